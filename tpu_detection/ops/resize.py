"""`F.interpolate` as matmuls."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tpu_detection.backend import without_autocast
from tpu_detection.backend.host_tables import made_on_host


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    **options: Any,
) -> Tensor:
    """Do what `F.interpolate` does. torch_xla's own is opaque on a TPU, and its gradient leaves the CPU backend."""
    if input.dim() != 4 or not input.is_floating_point():
        return F.interpolate(input, size, scale_factor, mode, **options)

    sides = [
        (input.shape[2 + axis], _along(size, axis), _along(scale_factor, axis), mode, tuple(options.items()))
        for axis in (0, 1)
    ]
    if all(repeats := [_repeats(*side) for side in sides]):
        return _repeat_cells(input, *repeats)
    rows, columns = (made_on_host(input.device, _matrix, *side).to(input.dtype) for side in sides)
    with without_autocast(input.device):
        wide = input @ columns
        return (wide.transpose(2, 3) @ rows).transpose(2, 3).contiguous()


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


def _matrix(length: int, size: int | None, factor: float | None, mode: str, options: Any) -> Tensor:
    """Return one axis's weights, [old, new]. Resizing is linear and separable, so resizing the identity gives them."""
    identity = torch.eye(length)[None, None]
    return F.interpolate(identity, size and (length, size), factor and (1.0, factor), mode, **dict(options))[0, 0]


@torch.compiler.assume_constant_result
def _repeats(*side: Any) -> int:
    """Return how often resizing repeats each cell, or 0 if it does anything else."""
    with _disable_current_modes():  # A tracer would hide the matrix's values.
        matrix = _matrix(*side)
        times = matrix.shape[1] // len(matrix)
        return times if torch.equal(matrix, torch.eye(len(matrix)).repeat_interleave(times, dim=1)) else 0
