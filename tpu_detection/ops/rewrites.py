"""Forms of common layers that stay on the device and suit a TPU, swapped in while someone else's module runs.

This reaches torchvision's backbones and users' own without changing their classes or state dicts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.ops import FrozenBatchNorm2d

from tpu_detection.backend import cpu_products, is_xla, without_autocast
from tpu_detection.backend.autograd import allow_backward
from tpu_detection.ops import stem
from tpu_detection.ops.bias import with_bias

_RESNET_POOL = ((3,), {"stride": 2, "padding": 1, "dilation": 1, "ceil_mode": False, "return_indices": False})
_MASK_ROI = (14, 14)


def xla_rewrites(model: nn.Module, device: torch.device) -> AbstractContextManager[object]:
    if not is_xla(device):
        return nullcontext()
    allow_backward(device)
    return _rewriting(model)


@contextmanager
def _rewriting(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        rewrites = stack.enter_context(_Rewrites())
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

    _latest: _Convolution | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d:
            return self._convolve(*_conv_arguments(*args, **kwargs))
        if func is F.relu:
            return self._rectify(*args, **kwargs)
        if func is F.max_pool2d and (pooled := self._pool_stem(*args, **kwargs)) is not None:
            return pooled
        return _REPLACEMENTS.get(func, func)(*args, **kwargs)

    def fold_norm(self, norm: FrozenBatchNorm2d, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor | None:
        """Replace a convolution and its frozen norm with one convolution.

        The norm would also turn bf16 into float32, and double the traffic of a ResNet's shortcuts.
        """
        source = self._source_of(inputs[0])
        if source is None or source.rectified:
            return None
        features, weight, bias, *settings = source.arguments
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias + scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
        return self._convolve(features, weight * scale.view(-1, 1, 1, 1), shift, *settings)

    def _source_of(self, tensor: Tensor) -> _Convolution | None:
        latest = self._latest
        return latest if latest and tensor is latest.output and tensor._version == latest.version else None

    def _convolve(self, images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        if stem.is_stem(images, weight, settings):
            output = with_bias(lambda bias: stem.convolve_blocks(images, weight, bias), bias, -3)
        else:
            output = with_bias(lambda bias: F.conv2d(images, weight, bias, *settings), bias, -3)
        self._latest = _Convolution((images, weight, bias, *settings), output, output._version)
        return output

    def _rectify(self, input: Tensor, inplace: bool = False) -> Tensor:
        source = self._source_of(input)
        is_roi = input.dtype == torch.bfloat16 and input.shape[2:] == _MASK_ROI and input.requires_grad
        output = _ReluWithoutMask.apply(input, inplace) if is_roi else F.relu(input, inplace)
        if source:
            self._latest = _Convolution(source.arguments, output, output._version, rectified=True)
        return output

    def _pool_stem(self, input: Tensor, *arguments: Any, **options: Any) -> Tensor | None:
        source = self._source_of(input)
        if source is None or not source.rectified or (arguments, options) != _RESNET_POOL:
            return None
        images, weight, bias, *settings = source.arguments
        fits = stem.is_stem(images, weight, settings) and stem.can_pool(images, weight)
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


def _transposed(input: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any, **options: Any) -> Tensor:
    return with_bias(lambda bias: F.conv_transpose2d(input, weight, bias, *settings, **options), bias, -3)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(lambda bias: cpu_products.linear(input, weight, bias), bias, -1)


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


def _batch_norm(input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **options: Any) -> Tensor:
    """Keeps the input's type, as on other devices. torch_xla's autocast widens it, and with it all that follows."""
    if running_mean is None or running_var is None:
        output = F.batch_norm(input, running_mean, running_var, **options)
    elif options["training"]:
        output = _norm_by_batch(input, running_mean, running_var, **options)
    else:
        output = _norm_by_running(input, running_mean, running_var, **options)
    return output.to(input.dtype)


def _norm_by_batch(input: Tensor, running_mean: Tensor, running_var: Tensor, **options: Any) -> Tensor:
    """torch_xla adds the batch's biased variance to the running one, where PyTorch adds the unbiased."""
    updated, momentum = running_var.clone(), options["momentum"]
    output = F.batch_norm(input, running_mean, updated, **options)
    added = updated.detach() - running_var * (1 - momentum)
    running_var.copy_(updated.detach() + added / (input.numel() // input.shape[1] - 1))
    return output


def _norm_by_running(
    input: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **_: Any
) -> Tensor:
    """torch_xla's own fails in the backward pass, which people run who freeze a norm with `eval()`."""
    per_channel = [-1, *[1] * (input.dim() - 2)]
    scale = (variance + eps).rsqrt()
    output = (input - mean.view(per_channel)) * (scale if weight is None else scale * weight).view(per_channel)
    return output if bias is None else output + bias.view(per_channel)


def _interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    **options: Any,
) -> Tensor:
    """torch_xla's own resize leaves the CPU backend for its gradient, and is an opaque call on a TPU."""
    if input.dim() != 4 or not input.is_floating_point():
        return F.interpolate(input, size, scale_factor, mode, **options)

    def matrix(axis: int) -> Tensor:
        """Resizing is linear and separable, so resizing the identity gives one axis's exact weights: [old, new]."""
        length = input.shape[2 + axis]
        new_size = None if size is None else (length, _along(size, axis))
        factor = None if scale_factor is None else (1.0, _along(scale_factor, axis))
        return F.interpolate(torch.eye(length)[None, None], new_size, factor, mode, **options)[0, 0]

    rows, columns = matrix(0), matrix(1)
    if _repeats(rows) and _repeats(columns):
        return _repeat_cells(input, rows.shape[1] // len(rows), columns.shape[1] // len(columns))
    with without_autocast(input.device):
        wide = input @ columns.to(input.dtype).to(input.device)
        return (wide.transpose(2, 3) @ rows.to(input.dtype).to(input.device)).transpose(2, 3)


def _repeat_cells(input: Tensor, down: int, across: int) -> Tensor:
    batch, channels, height, width = input.shape
    if input.dtype == torch.bfloat16 and (down, across) == (2, 2):
        # The TPU compiler fuses a convolution, and its gradient, with the sum around it. It writes a broadcast out.
        kernel = torch.eye(channels, dtype=input.dtype, device=input.device)[:, :, None, None].expand(-1, -1, 2, 2)
        return F.conv_transpose2d(input, kernel, stride=2)
    copies = input[:, :, :, None, :, None].expand(-1, -1, -1, down, -1, across)
    return copies.reshape(batch, channels, height * down, width * across)


def _along(value: Any, axis: int) -> Any:
    return value[axis] if isinstance(value, Sequence) else value


def _repeats(matrix: Tensor) -> bool:
    """Whether resizing by `matrix` only repeats each cell a whole number of times."""
    old, new = matrix.shape
    return torch.equal(matrix, torch.eye(old).repeat_interleave(new // old, dim=1))


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    F.interpolate: _interpolate,
    F.batch_norm: _batch_norm,
    F.linear: _linear,
    F.conv_transpose2d: _transposed,
}
