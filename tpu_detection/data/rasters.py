"""Ground-truth masks as rasters of one size, each with the window of the canvas that it covers."""

import math

import numpy as np
import torch
from torch import Tensor

RASTER = 112
_BORDER = 2
"""Cells of zeros round the mask, so that bilinear samples fade out as they would on the whole canvas."""


def rasterise(mask: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> tuple[Tensor, Tensor]:
    """The raster and window of `mask[rows][:, columns]`, without building that whole image.

    Returns [RASTER, RASTER] uint8 coverage and x1, y1, x2, y2. Lossless along an axis where the mask fits.
    """
    top, bottom = _window(mask.max(axis=1)[rows])
    left, right = _window(mask.max(axis=0)[columns])
    inside = mask[rows[top:bottom]][:, columns[left:right]] != 0
    coverage = torch.zeros(bottom - top, right - left)
    coverage[: inside.shape[0], : inside.shape[1]] = torch.from_numpy(inside)
    raster = _shrink_rows(_shrink_rows(coverage).T).T
    return raster.mul(255).round().to(torch.uint8), torch.tensor([left, top, right, bottom])


def _window(occupied: np.ndarray) -> tuple[int, int]:
    where = np.flatnonzero(occupied)
    if len(where) == 0:
        return 0, RASTER
    first, stop = int(where[0]), int(where[-1]) + 1
    border = max(_BORDER, math.ceil(_BORDER * (stop - first) / (RASTER - 2 * _BORDER)))
    start = max(first - border, 0)
    return start, max(min(stop + border, len(occupied)), start + RASTER)


def _shrink_rows(values: Tensor) -> Tensor:
    """Average over RASTER equal bands. Unlike `interpolate(mode="area")`, a row on a boundary is shared."""
    length = len(values)
    if length == RASTER:
        return values
    edges = torch.linspace(0, length, RASTER + 1)
    row = edges.long().clamp(max=length - 1)
    integral = values.cumsum(0)[row] - values[row] * (row + 1 - edges)[:, None]
    return integral.diff(dim=0) * (RASTER / length)
