"""Stretch mask logits over their window of an image, on the host. They are resized before the sigmoid or threshold."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tpu_detection.core.canvas import Size
from tpu_detection.core.rle import MaskCrop

_BAND = 256
"""So many rows are interpolated at a time, since a large photograph is hundreds of megabytes of floats."""


def probabilities_in_image(logits: Tensor, windows: Tensor, size: Size) -> Tensor:
    """Return [N, height, width] for logits [N, h, w] in windows [N, 4]. Outside its window a mask is 0."""
    masks = logits.new_zeros(len(logits), *size, dtype=torch.float32)
    for index, window in enumerate(windows.tolist()):
        rows, columns = _pixels(window[1], window[3], size[0]), _pixels(window[0], window[2], size[1])
        for band, values in _bands(logits[index], window, rows, columns):
            masks[index, band.start : band.stop, columns.start : columns.stop] = values.sigmoid()
    return masks


def positive_pixels(logits: Tensor, window: Sequence[float], size: Size) -> MaskCrop:
    """Return the pixels where logits [h, w] in a window are above 0, computing only those near a positive cell."""
    spans, positive = [], (logits > 0).numpy()
    for axis, (start, stop) in enumerate((window[1::2], window[::2])):
        if not len(cells := np.flatnonzero(positive.any(1 - axis))):
            return MaskCrop(np.zeros((0, 0), bool), 0, 0)
        step = (stop - start) / logits.shape[axis]
        reach = max(start + (cells[0] - 1) * step, start), min(start + (cells[-1] + 2) * step, stop)
        spans.append(_pixels(*reach, size[axis]))
    rows, columns = spans
    inside = np.zeros((len(rows), len(columns)), bool)
    for band, values in _bands(logits, window, rows, columns):
        inside[band.start - rows.start : band.stop - rows.start] = values.numpy() > 0
    return MaskCrop(inside, rows.start, columns.start)


def _pixels(start: float, stop: float, length: int) -> range:
    """Return the image's pixels along one axis whose centres lie between `start` and `stop`."""
    first = max(math.ceil(start - 0.5), 0)
    return range(first, max(min(math.ceil(stop - 0.5), length), first))


def _bands(logits: Tensor, window: Sequence[float], rows: range, columns: range) -> Iterator[tuple[range, Tensor]]:
    """Yield the logits of those pixels, a band of rows at a time."""
    if rows and columns:
        wide = _stretched(logits.float().T, window[0], window[2], columns).T.contiguous()
        for first in range(0, len(rows), _BAND):
            band = rows[first : first + _BAND]
            yield band, _stretched(wide, window[1], window[3], band)


def _stretched(values: Tensor, start: float, stop: float, pixels: range) -> Tensor:
    """Interpolate the rows of `values`, which span `start` to `stop`, at some pixels, as `F.interpolate` would."""
    centres, last = torch.arange(pixels.start, pixels.stop, device=values.device) + 0.5, len(values) - 1
    places = ((centres - start) * (len(values) / (stop - start)) - 0.5).clamp(0, last)
    low = places.long()
    return values.index_select(0, low).lerp(values.index_select(0, (low + 1).clamp(max=last)), (places - low)[:, None])
