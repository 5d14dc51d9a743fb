"""Resizing and RoIAlign, with the conventions of PyTorch and torchvision."""

from typing import Any

import numpy as np

from .stages import Quantized


def resize(values: np.ndarray, size: tuple[int, int], *, cubic: bool = False) -> np.ndarray:
    """Resize the first two axes to float32, bilinear or bicubic, with no antialiasing."""
    for axis, length in enumerate(size):
        old = values.shape[axis]
        position = (np.arange(length, dtype=np.float32) + 0.5) * np.float32(old / length) - 0.5
        cells = np.floor(position) + np.arange(*((-1, 3) if cubic else (0, 2)), dtype=np.float32)[:, None]
        weights = (_cubic if cubic else _linear)(np.abs(position - cells))
        shape = [-1 if each == axis else 1 for each in range(values.ndim)]
        taps = zip(cells.astype(np.intp), weights, strict=True)
        terms = [values.take(at, axis, mode="clip") * weight.reshape(shape) for at, weight in taps]
        values = sum(terms[1:], terms[0])
    return values


def roi_align(features: list[Quantized], boxes: np.ndarray, settings: dict[str, Any]) -> np.ndarray:
    """Pool each box from the int8 map of its own level, [1, h, w, C]. Returns [R, side, side, C] in real units."""
    side, channels = settings["side"], features[0].values.shape[3]
    levels = np.searchsorted(settings["level_areas"], (boxes[:, 2:] - boxes[:, :2]).prod(1), side="right")
    pooled = np.empty((len(boxes), side, side, channels), np.float32)
    for level in np.unique(levels):
        (own,), feature = np.nonzero(levels == level), features[level]
        x1, y1, x2, y2 = (boxes[own] * np.float32(settings["scales"][level])).T
        rows, top, bottom = _bin_weights(y1, y2, feature.values.shape[1], settings)
        columns, left, right = _bin_weights(x1, x2, feature.values.shape[2], settings)
        columns *= np.float32(feature.scale)
        for at, index in enumerate(own):
            down, across = slice(top[at], bottom[at]), slice(left[at], right[at])
            window = np.subtract(feature.values[0, down, across], feature.zero_point, dtype=np.float32)
            # Many small matmuls, which a BLAS keeps to one thread. Its pool would fight the interpreter's.
            lines = columns[at, :, across] @ window
            pooled[index] = (rows[at, :, down] @ lines.transpose(1, 0, 2)).transpose(1, 0, 2)
    return pooled


def _bin_weights(
    start: np.ndarray, end: np.ndarray, cells: int, settings: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights [R, side, cells] along one axis, and the range of cells that each RoI reads."""
    side, samples = settings["side"], settings["samples"]
    fractions = (np.arange(side * samples, dtype=np.float32) + 0.5) / (side * samples)
    positions = start[:, None] + np.maximum(end - start, 1)[:, None] * fractions
    inside, positions = (positions >= -1) & (positions <= cells), positions.clip(0, cells - 1)
    weights = _linear(np.abs(positions[:, :, None] - np.arange(cells, dtype=np.float32))) * inside[:, :, None]
    first, last = np.floor(positions[:, 0]).astype(int), np.ceil(positions[:, -1]).astype(int)
    return weights.reshape(len(start), side, samples, cells).mean(2), first, last + 1


def _linear(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(distance: np.ndarray) -> np.ndarray:
    """Keys' kernel with a = -0.75."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return np.where(distance <= 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)
