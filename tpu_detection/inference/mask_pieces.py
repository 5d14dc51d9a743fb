"""Compare the pieces of masks that neighbouring tiles give."""

import numpy as np

from tpu_detection.core.rle import MaskCrop
from tpu_detection.core.tiling import Window

_LEAST_SHARE = 0.1
"""The islands that meet must make up this share of at least one mask. Smaller ones are mere specks."""


def overlap_of(mask: MaskCrop, tile: Window, common: Window) -> MaskCrop:
    """Return the part of a tile's mask that lies in `common`, relative to that window's corner."""
    top, left = mask.top + tile.top - common.top, mask.left + tile.left - common.left
    height, width = common.bottom - common.top, common.right - common.left
    inside = mask.pixels[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    # A view would keep the whole mask alive, and one that is not tied to its box can fill the tile.
    return MaskCrop(inside.copy(), max(top, 0), max(left, 0))


def agreement(first: MaskCrop, second: MaskCrop) -> float:
    """Return the IoU of those islands of two masks that meet, with a pixel's slack for thin objects.

    An object that crosses the overlap twice may be one detection in one tile and two in the other. Each of the two
    then agrees with only one island.
    """
    ours, theirs = _side_by_side(first, second)
    met = _islands(ours, _grown(theirs)), _islands(theirs, _grown(ours))
    if not any(part.sum() > _LEAST_SHARE * whole.sum() for part, whole in zip(met, (ours, theirs), strict=True)):
        return 0.0
    ours, theirs = map(_grown, met)
    return float((ours & theirs).sum() / (ours | theirs).sum())


def touch(first: MaskCrop, second: MaskCrop) -> bool:
    ours, theirs = _side_by_side(first, second)
    return bool((_grown(ours) & theirs).any())


def _side_by_side(*masks: MaskCrop) -> np.ndarray:
    """Paste each mask into a frame that holds them all, with an empty border. Return [masks, h, w]."""
    starts = np.array([(each.top, each.left) for each in masks])
    starts += 1 - starts.min(0)
    ends = starts + np.array([each.pixels.shape for each in masks])
    frames = np.zeros((len(masks), *(ends.max(0) + 1)), bool)
    for frame, each, (top, left), (bottom, right) in zip(frames, masks, starts, ends, strict=True):
        frame[top:bottom, left:right] = each.pixels
    return frames


def _grown(pixels: np.ndarray) -> np.ndarray:
    """Dilate a mask by a pixel in all eight directions. Its border must be empty."""
    for axis in (0, 1):
        pixels = pixels | np.roll(pixels, 1, axis) | np.roll(pixels, -1, axis)
    return pixels


def _islands(pixels: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the connected parts of `pixels` that hold a seed."""
    from scipy import ndimage  # It is slow to import, and only tiled masks need it.

    numbers, _ = ndimage.label(pixels, np.ones((3, 3)))
    return np.isin(numbers, numbers[pixels & seeds])
