"""Forms of common layers that stay on the device and suit a TPU, swapped in while someone else's module runs.

This reaches torchvision's backbones and users' own without changing their classes or state dicts.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tpu_detection.backend import is_xla


def xla_rewrites(device: torch.device) -> AbstractContextManager[object]:
    return _Rewrites() if is_xla(device) else nullcontext()


class _Rewrites(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REWRITES.get(func, func)(*args, **(kwargs or {}))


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
        batch, channels, height, width = input.shape
        copies = input[:, :, :, None, :, None].expand(
            -1, -1, -1, rows.shape[1] // height, -1, columns.shape[1] // width
        )
        return copies.reshape(batch, channels, rows.shape[1], columns.shape[1])
    with torch.autocast(input.device.type, enabled=False):
        wide = input @ columns.to(input.dtype).to(input.device)
        return (wide.transpose(2, 3) @ rows.to(input.dtype).to(input.device)).transpose(2, 3)


def _along(value: Any, axis: int) -> Any:
    return value[axis] if isinstance(value, Sequence) else value


def _repeats(matrix: Tensor) -> bool:
    """Whether resizing by `matrix` only repeats each cell a whole number of times."""
    old, new = matrix.shape
    return torch.equal(matrix, torch.eye(old).repeat_interleave(new // old, dim=1))


_REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {F.interpolate: _interpolate}
