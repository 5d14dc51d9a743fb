"""Forms of common layers that stay on the device and suit a TPU, swapped in while someone else's module runs.

This reaches torchvision's backbones and users' own without changing their classes or state dicts.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.ops import FrozenBatchNorm2d

from tpu_detection.backend import cpu_products, is_static, is_xla
from tpu_detection.backend.autograd import allow_backward
from tpu_detection.ops import stem
from tpu_detection.ops.bias import with_bias
from tpu_detection.ops.norms import batch_norm
from tpu_detection.ops.random import dropout
from tpu_detection.ops.resize import interpolate

_RESNET_POOL = ((3, 3), (2, 2), (1, 1), (1, 1), False, False)
_MASK_ROI = (14, 14)

applied: Counter[str] = Counter()
"""How often each rewrite has matched. Tests hold these counts, so that one cannot stop matching unnoticed."""


def tpu_rewrites(model: nn.Module, device: torch.device) -> AbstractContextManager[object]:
    """Apply the rewrites to all that runs in the `with` block, if the device wants them."""
    if is_xla(device):
        allow_backward(device)
    return _rewriting(model, device) if is_static(device) else nullcontext()


@contextmanager
def _rewriting(model: nn.Module, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        rewrites = stack.enter_context(_Rewrites(_FOR_TPUS | (_FOR_TORCH_XLA if is_xla(device) else {})))
        for module in model.modules():
            if type(module) is FrozenBatchNorm2d:
                stack.enter_context(module.register_forward_hook(rewrites.fold_norm, prepend=True))
        yield


class _Convolution(NamedTuple):
    arguments: Sequence[Any]
    output: Tensor
    version: int
    """The output's count of in-place changes when it was made."""
    rectified: bool = False


class _Rewrites(TorchFunctionMode):
    """A rewrite of several layers returns a new result for the last one. XLA drops the old, which nothing uses."""

    def __init__(self, replacements: Mapping[Any, Callable[..., Tensor]]) -> None:
        super().__init__()
        self._replacements = replacements
        self._latest: _Convolution | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d:
            return self._convolve(*_conv_arguments(*args, **kwargs))
        if func is F.relu:
            return self._rectify(*args, **kwargs)
        if func is F.max_pool2d and (pooled := self._pool_stem(*args, **kwargs)) is not None:
            return pooled
        return self._replacements.get(func, func)(*args, **kwargs)

    def fold_norm(self, norm: FrozenBatchNorm2d, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor | None:
        """Replace a convolution and its frozen norm with one convolution.

        The norm would also turn bf16 into float32, and double the traffic of a ResNet's shortcuts.
        """
        source = self._source_of(inputs[0])
        if source is None or source.rectified:
            return None
        applied["folded norm"] += 1
        features, weight, bias, *settings = source.arguments
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias + scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
        return self._convolve(features, weight * scale.view(-1, 1, 1, 1), shift, *settings)

    def _source_of(self, tensor: Tensor) -> _Convolution | None:
        latest = self._latest
        return latest if latest and tensor is latest.output and tensor._version == latest.version else None

    def _convolve(self, images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        if stem.is_stem(images, weight, settings):
            applied["stem"] += 1
            output = with_bias(lambda bias: stem.convolve_blocks(images, weight, bias), bias, -3)
        else:
            output = with_bias(lambda bias: F.conv2d(images, weight, bias, *settings), bias, -3)
        self._latest = _Convolution((images, weight, bias, *settings), output, output._version)
        return output

    def _rectify(self, input: Tensor, inplace: bool = False) -> Tensor:
        source = self._source_of(input)
        is_roi = input.dtype == torch.bfloat16 and input.shape[2:] == _MASK_ROI and input.requires_grad
        applied["maskless ReLU"] += is_roi
        output = _ReluWithoutMask.apply(input, inplace) if is_roi else F.relu(input, inplace)
        if source:
            self._latest = _Convolution(source.arguments, output, output._version, rectified=True)
        return output

    def _pool_stem(self, input: Tensor, *arguments: Any, **options: Any) -> Tensor | None:
        source = self._source_of(input)
        if source is None or not source.rectified or _pool_settings(*arguments, **options) != _RESNET_POOL:
            return None
        images, weight, bias, *settings = source.arguments
        fits = stem.is_stem(images, weight, settings) and stem.can_pool(images, weight)
        applied["pooled stem"] += fits
        return stem.convolve_and_pool(images, weight, bias) if fits else None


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
    return with_bias(lambda bias: cpu_products.linear(input, weight, bias), bias, -1)


def _average_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """torch_xla leaves the device for `ceil_mode` with `count_include_pad`, even where there is no padding to count."""
    counts_padding = count_include_pad and any(padding if isinstance(padding, Sequence) else [padding])
    return F.avg_pool2d(input, kernel_size, stride, padding, ceil_mode, counts_padding, divisor_override)


class _ReluWithoutMask(torch.autograd.Function):
    """The TPU compiler packs a ReLU's mask into bits. In the RoI heads that costs a pass and saves nothing."""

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
    applied["resize"] += 1
    return interpolate(*arguments, **options)


_FOR_TPUS: dict[Any, Callable[..., Tensor]] = {F.interpolate: _resize}
_FOR_TORCH_XLA: dict[Any, Callable[..., Tensor]] = {
    F.avg_pool2d: _average_pool,
    F.batch_norm: batch_norm,
    F.dropout: dropout,
    F.linear: _linear,
    F.conv_transpose2d: _transposed,
}
