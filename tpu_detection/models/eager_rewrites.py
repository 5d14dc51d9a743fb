"""Faster forms of a model's layers on a CPU or GPU, swapped in while it runs."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.ops import FrozenBatchNorm2d

from tpu_detection.backend import runs_eagerly
from tpu_detection.models.common.stock_checks import hooks_of

_LIBRARIES = {"torch", "torchvision", "timm", "transformers", "tpu_detection"}
_RESNETS = ("torchvision.models.resnet", "timm.models.resnet")


def may_take_shortcuts(model: nn.Module, device: torch.device) -> bool:
    """True if the model runs eagerly, and has no layer or hook of the user's that could notice a shortcut."""
    return runs_eagerly(device) and all(map(_is_as_shipped, model.modules()))


def eager_rewrites(model: nn.Module, device: torch.device) -> AbstractContextManager[object]:
    """Fold frozen norms into their convolutions. Under autocast, also keep feature maps in channels-last order."""
    return _Convolutions(_norms_after_convolutions(model)) if may_take_shortcuts(model, device) else nullcontext()


class _Convolutions(TorchFunctionMode):
    def __init__(self, norms: dict[Tensor, FrozenBatchNorm2d]) -> None:
        super().__init__()
        self._norms = norms
        self._normalised: Tensor | None = None
        """The output of a folded convolution, until its norm has tried to scale and shift it again."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and len(args) > 2:
            return self._convolve(*args, **(kwargs or {}))
        if args and args[0] is self._normalised and func in (Tensor.mul, Tensor.__mul__, Tensor.add, Tensor.__add__):
            self._normalised = args[0] if func in (Tensor.mul, Tensor.__mul__) else None
            return args[0]
        return func(*args, **(kwargs or {}))

    def _convolve(self, maps: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any, **options: Any) -> Tensor:
        if norm := self._norms.get(weight):
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight, bias = weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale
        if torch.is_autocast_enabled(maps.device.type):  # In float32 it can double the time of a backward pass.
            maps = maps.contiguous(memory_format=torch.channels_last)
        output = F.conv2d(maps, weight, bias, *settings, **options)
        self._normalised = output if norm else None
        return output


def _norms_after_convolutions(model: nn.Module) -> dict[Tensor, FrozenBatchNorm2d]:
    """Map a convolution's weight to the frozen norm that always gets its output, in blocks whose order we know."""
    uses = Counter[Tensor](weight for _, weight in model.named_parameters(remove_duplicate=False))
    return {
        first.weight: second
        for block in model.modules()
        if type(block).forward is nn.Sequential.forward or type(block).__module__ in _RESNETS
        for first, second in pairwise(block._modules.values())
        if type(first) is nn.Conv2d and type(second) is FrozenBatchNorm2d
        if first.bias is None and uses[first.weight] == 1
    }


def _is_as_shipped(layer: nn.Module) -> bool:
    """True if the layer has no hook, and both its class and its `forward` come from a library that we know."""
    forward = getattr(layer.forward, "__func__", layer.forward)
    # Not the function's `__module__`, which functools.wraps copies.
    homes = type(layer).__module__, getattr(forward, "__globals__", {}).get("__name__", "")
    # Gradient checkpointing runs layers again in the backward pass, where no rewrite applies.
    is_recomputed = vars(layer).get("grad_checkpointing") or vars(layer).get("gradient_checkpointing")
    return not (hooks_of(layer) or is_recomputed) and all(home.partition(".")[0] in _LIBRARIES for home in homes)
