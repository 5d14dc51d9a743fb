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

from tpu_detection.backend import is_xla
from tpu_detection.ops.select import positions

_CONV_ARGUMENTS = 7
"""nn.Conv2d passes them all, in order."""


def xla_rewrites(model: nn.Module, device: torch.device) -> AbstractContextManager[object]:
    return _rewriting(model) if is_xla(device) else nullcontext()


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


class _Rewrites(TorchFunctionMode):
    _latest: _Convolution | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.conv2d or len(args) != _CONV_ARGUMENTS:
            return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))
        result = _convolve(*args)
        self._latest = _Convolution(args, result, result._version)
        return result

    def fold_norm(self, norm: FrozenBatchNorm2d, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor | None:
        """Replace a convolution and its frozen norm with one convolution. XLA drops the two, which nothing uses.

        The norm would also turn bf16 into float32, and double the traffic of a ResNet's shortcuts.
        """
        latest = self._latest
        if latest is None or inputs[0] is not latest.output or latest.output._version != latest.version:
            return None
        features, weight, bias, *settings = latest.arguments
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias + scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
        return _convolve(features, weight * scale.view(-1, 1, 1, 1), shift, *settings)


def _convolve(images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """A stem in bf16 runs on 2x2 blocks of pixels: a TPU pads channels to 128, so three waste nearly all its work."""
    half = weight.shape[2] // 2
    is_stem = weight.shape[1] <= 4 and weight.shape[2:] == (2 * half + 1,) * 2
    halves = settings == ((2, 2), (half, half), (1, 1), 1) and [side % 2 for side in images.shape[2:]] == [0, 0]
    in_bf16 = torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla") == torch.bfloat16
    if not (is_stem and halves and in_bf16):
        return F.conv2d(images, weight, bias, *settings)

    # A product with a one-hot matrix separates odd and even columns, exactly and faster than a transposition.
    column = positions(images.shape[3], images)
    separate = (column[:, None, None] == column.view(-1, 2)).bfloat16()
    blocks = torch.einsum("bcyix,xvj->bcijyv", images.bfloat16().unflatten(2, (-1, 2)), separate).flatten(1, 3)
    odd, before = half % 2, (half + 1) // 2
    weight = F.pad(weight, (odd, 1 - odd) * 2).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    weight = weight.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    return F.conv2d(F.pad(blocks, (before, half - before) * 2), weight, bias)


def _batch_norm(input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **options: Any) -> Tensor:
    """torch_xla adds the batch's biased variance to the running one, where PyTorch adds the unbiased."""
    if not options["training"] or running_var is None:
        return F.batch_norm(input, running_mean, running_var, **options)
    updated, momentum = running_var.clone(), options["momentum"]
    output = F.batch_norm(input, running_mean, updated, **options)
    added = updated.detach() - running_var * (1 - momentum)
    running_var.copy_(updated.detach() + added / (input.numel() // input.shape[1] - 1))
    return output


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
    with torch.autocast(input.device.type, enabled=False):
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


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {F.interpolate: _interpolate, F.batch_norm: _batch_norm}
