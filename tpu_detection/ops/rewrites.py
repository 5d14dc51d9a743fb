"""Forms of common layers that stay on the device and suit a TPU, swapped in while someone else's module runs.

This reaches torchvision's backbones and users' own without changing their classes or state dicts.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tpu_detection.backend import front_end_of, is_static
from tpu_detection.backend.batch_norm import batch_norm
from tpu_detection.backend.peers import has_peers
from tpu_detection.backend.tracing import tensors_in
from tpu_detection.ops import stem
from tpu_detection.ops.bias import with_bias
from tpu_detection.ops.random import dropout, fill_by_chance
from tpu_detection.ops.replacing import Replacing
from tpu_detection.ops.resize import interpolate

_RESNET_POOL = ((3, 3), (2, 2), (1, 1), (1, 1), False, False)
_MASK_ROI = (14, 14)
_METADATA_CALLS = ("__get__", "dim", "size", "numel")
"""Calls that neither change a tensor nor use its values."""

applied: Counter[str] = Counter()
"""How often each rewrite has matched. Tests check these counts, so that one cannot stop matching unnoticed."""


def tpu_rewrites(device: torch.device) -> AbstractContextManager[object]:
    """Apply the rewrites to all that runs in the `with` block, if the device or a shared batch wants them."""
    front_end, for_peers = front_end_of(device), _FOR_PEERS if has_peers() else {}
    front_end.allow_backward(device)
    if is_static(device):
        return _Rewrites({**_FOR_TPUS, **front_end.corrections(), **for_peers}, front_end.max_pools())
    return Replacing(for_peers) if for_peers else nullcontext()


class _Convolution(NamedTuple):
    arguments: Sequence[Any]
    output: Tensor
    scale: Tensor | None = None
    """The factor for each channel that `output` has been multiplied by."""
    rectified: bool = False


class _Rewrites(TorchFunctionMode):
    """Swaps in the rewrites. One that spans several layers recomputes the last, and XLA drops the unused result."""

    def __init__(self, replacements: Mapping[Any, Callable[..., Tensor]], max_pools: Sequence[Any]) -> None:
        super().__init__()
        self._replacements, self._max_pools = replacements, max_pools
        self._latest: _Convolution | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, source = kwargs or {}, self._latest
        if source is not None and any(each is source.output for each in tensors_in([args, kwargs])):
            result = self._continue(source, func, args, kwargs)
            if result is not None:
                return result
        if func is F.conv2d:
            return self._convolve(*_conv_arguments(*args, **kwargs))
        if func is F.relu:
            return _rectify(*args, **kwargs)
        return self._replacements.get(func, func)(*args, **kwargs)

    def _continue(self, source: _Convolution, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Return the result of a call on the latest convolution's output, if a rewrite covers both."""
        if func in self._max_pools:
            # Inside an autograd function, as TorchTPU's pool is, the gradient would still go through the old form.
            is_hidden = source.output.requires_grad and not torch.is_grad_enabled()
            return _pooled_stem(source, *args[1:], **kwargs) if source.rectified and not is_hidden else None
        if getattr(func, "__name__", "") in _METADATA_CALLS:
            return None
        self._latest = None  # Any other call may change the output in place.
        if source.rectified or not args or args[0] is not source.output:
            return None
        if func is F.relu and source.scale is None:
            self._latest = _Convolution(source.arguments, _rectify(*args, **kwargs), rectified=True)
            return self._latest.output
        if kwargs or len(args) != 2 or not _is_frozen_per_channel(args[1], source.output):
            return None
        if func in (Tensor.mul, Tensor.__mul__) and source.scale is None:
            self._latest = _Convolution(source.arguments, args[0] * args[1], args[1].flatten())
            return self._latest.output
        if func in (Tensor.add, Tensor.__add__) and source.scale is not None:
            return self._fold_norm(source.arguments, source.scale, args[1].flatten())
        return None

    def _fold_norm(self, arguments: Sequence[Any], scale: Tensor, shift: Tensor) -> Tensor:
        """Replace a convolution and its frozen norm, which scales and shifts, with one convolution.

        The norm would also turn bf16 into float32, and double the traffic of a ResNet's shortcuts.
        """
        _count("folded norm")
        features, weight, bias, *settings = arguments
        shift = shift if bias is None else shift + scale * bias
        return self._convolve(features, weight * scale.view(-1, 1, 1, 1), shift, *settings)

    def _convolve(self, images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        if stem.is_stem(images, weight, settings):
            _count("stem")
            output = with_bias(lambda bias: stem.convolve_blocks(images, weight, bias), bias, -3)
        else:
            output = with_bias(lambda bias: F.conv2d(images, weight, bias, *settings), bias, -3)
        self._latest = _Convolution((images, weight, bias, *settings), output)
        return output


def _is_frozen_per_channel(values: Any, maps: Tensor) -> bool:
    is_per_channel = isinstance(values, Tensor) and maps.dim() == 4 and values.shape == (1, maps.shape[1], 1, 1)
    return is_per_channel and values.dtype == torch.float32 and not values.requires_grad


def _rectify(input: Tensor, inplace: bool = False) -> Tensor:
    if input.dtype == torch.bfloat16 and input.shape[2:] == _MASK_ROI and input.requires_grad:
        _count("maskless ReLU")
        return _ReluWithoutMask.apply(input, inplace)
    return F.relu(input, inplace)


def _pooled_stem(source: _Convolution, *arguments: Any, **options: Any) -> Tensor | None:
    images, weight, bias, *settings = source.arguments
    if _pool_settings(*arguments, **options) != _RESNET_POOL:
        return None
    if not (stem.is_stem(images, weight, settings) and stem.can_pool(images, weight)):
        return None
    _count("pooled stem")
    return stem.convolve_and_pool(images, weight, bias)


def _count(rewrite: str) -> None:
    if not torch.compiler.is_compiling():  # torch.compile would compile again whenever a count changed.
        applied[rewrite] += 1


def _conv_arguments(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Any, ...]:
    return input, weight, bias, stride, padding, dilation, groups


def _pool_settings(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Any, ...]:
    sizes = (kernel_size, stride or kernel_size, padding, dilation)
    return *(tuple(each) if isinstance(each, Sequence) else (each, each) for each in sizes), ceil_mode, return_indices


def _transposed(input: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any, **options: Any) -> Tensor:
    return with_bias(lambda bias: F.conv_transpose2d(input, weight, bias, *settings, **options), bias, -3)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(lambda bias: front_end_of(input.device).linear(input, weight, bias), bias, -1)


class _ReluWithoutMask(torch.autograd.Function):
    """A ReLU that saves no mask. The TPU compiler packs masks into bits, which only costs time in the RoI heads."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, inplace: bool) -> Tensor:
        output = input.relu_() if inplace else input.relu()
        if inplace:
            ctx.mark_dirty(input)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # 0 or 1, as a TPU has no subnormal numbers. torch_xla's `sign` would make a mask too.
        return gradient * (ctx.saved_tensors[0] * 2.0**126).clamp(max=1), None


def _resize(*arguments: Any, **options: Any) -> Tensor:
    _count("resize")
    return interpolate(*arguments, **options)


_FOR_TPUS: dict[Any, Callable[..., Tensor]] = {
    F.interpolate: _resize,
    F.dropout: dropout,
    F.linear: _linear,
    F.conv_transpose2d: _transposed,
}
_FOR_PEERS: dict[Any, Callable[..., Tensor]] = {
    F.batch_norm: batch_norm,
    F.dropout: dropout,
    Tensor.bernoulli_: fill_by_chance,
}
"""All processes have the same seed, so their own draws would repeat one another's."""
