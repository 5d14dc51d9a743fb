"""`F.interpolate` as matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import without_autocast


def interpolate(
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
        return (wide.transpose(2, 3) @ rows.to(input.dtype).to(input.device)).transpose(2, 3).contiguous()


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
