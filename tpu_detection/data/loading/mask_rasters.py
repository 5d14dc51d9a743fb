"""Ground-truth masks as rasters of one size, each with the window of the canvas that it covers."""

import math
from typing import NamedTuple

import numpy as np

from tpu_detection.core.rle import MaskCrop

RASTER = 112
_BORDER = 2
"""Cells of zeros round the mask, so that bilinear samples fade out as they would on the whole canvas."""


class _Span(NamedTuple):
    """A mask's window along one axis of the canvas, from `start` to `stop`."""

    start: int
    stop: int
    first: int
    sources: np.ndarray
    """The crop's pixel at each position from `first` on."""


def rasterise(mask: MaskCrop, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, tuple[int, int, int, int]]:
    """Return the raster and window of `whole_mask[rows][:, columns]`, at the cost of the object alone.

    They are [RASTER, RASTER] uint8 coverage and x1, y1, x2, y2. Nothing is lost along an axis where the mask fits.
    """
    down, across = _span(rows - mask.top, mask.pixels.shape[0]), _span(columns - mask.left, mask.pixels.shape[1])
    if down is None or across is None:
        return np.zeros((RASTER, RASTER), np.uint8), (0, 0, RASTER, RASTER)
    coverage = _shrink_rows(_shrink_rows(mask.pixels.T, across).T, down)
    return np.rint(coverage * np.float32(255)).astype(np.uint8), (across.start, down.start, across.stop, down.stop)


def _span(sources: np.ndarray, length: int) -> _Span | None:
    (where,) = ((sources >= 0) & (sources < length)).nonzero()
    if len(where) == 0:
        return None
    first, stop = int(where[0]), int(where[-1]) + 1
    border = max(_BORDER, math.ceil(_BORDER * (stop - first) / (RASTER - 2 * _BORDER)))
    start = max(first - border, 0)
    return _Span(start, max(min(stop + border, len(sources)), start + RASTER), first, sources[first:stop])


def _shrink_rows(values: np.ndarray, span: _Span) -> np.ndarray:
    """Average the window's rows over RASTER equal bands. A row on a boundary is shared between two."""
    length, offset = span.stop - span.start, span.first - span.start
    if length == RASTER:
        bands = np.zeros((RASTER, values.shape[1]), values.dtype)
        bands[offset : offset + len(span.sources)] = values[span.sources]
        return bands
    edges = np.arange(RASTER + 1) * length / RASTER - offset
    row = np.floor(edges[:-1]).astype(np.intp)[:, None] + np.arange(math.ceil(length / RASTER) + 1)
    overlap = np.minimum(row + 1, edges[1:, None]) - np.maximum(row, edges[:-1, None])
    share = np.where((overlap > 0) & (row >= 0) & (row < len(span.sources)), overlap * (RASTER / length), 0)
    taps = np.ascontiguousarray(values, np.float32)[span.sources.take(row, mode="clip")]
    return (share.astype(np.float32)[:, None] @ taps)[:, 0]
