"""In users' own loops, run the forward and the backward pass as one program each, on a front end that needs that."""

import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tpu_detection.backend import front_end_of
from tpu_detection.backend.replaying import Replayer
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.models.common.stock_checks import hooks_of

if TYPE_CHECKING:
    from tpu_detection.models.detector import Detector

_replayers: weakref.WeakKeyDictionary[nn.Module, tuple[Hashable, dict[Hashable, Replayer]]]
_replayers = weakref.WeakKeyDictionary()
"""Each model's tensors and its replayer for each mode. They are kept here so that the model can be pickled."""


def call_padded(model: "Detector", images: ImageBatch, targets: Instances | None) -> Any:
    """Call `model.forward_padded`, replayed unless that would skip a hook or a gradient of the images."""
    device = images.pixels.device
    front_end = front_end_of(device)
    if not front_end.runs_op_by_op or torch.compiler.is_compiling() or images.pixels.requires_grad or _has_hooks(model):
        return model.forward_padded(images, targets)

    state = [*model.parameters(), *model.buffers()]
    tensors = tuple((id(each), each.shape, each.dtype) for each in state)
    if _replayers.get(model, (None,))[0] != tensors:
        _replayers[model] = tensors, {}
    weights = [each for each in state if each.requires_grad and torch.is_grad_enabled()]
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    mode = *(each.training for each in model.modules()), *map(id, weights), autocast, front_end.current_precision()
    by_mode = _replayers[model][1]
    if mode not in by_mode:
        own: Any = weakref.proxy(model)  # Otherwise the replayer would keep the model alive.
        by_mode[mode] = Replayer(lambda *batch: own.forward_padded(*batch), state, device, own, weights)
    return by_mode[mode](images, targets)


def _has_hooks(model: nn.Module) -> bool:
    """True if a layer has a hook. transformers' own do not count: they only collect outputs within one call."""
    hooks = (hook for layer in list(model.modules())[1:] for hook in hooks_of(layer))
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
