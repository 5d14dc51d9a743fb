"""Mosaic and copy-paste, which put parts of other images on the canvas. Neither needs more slots than it is given."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from tpu_detection.core.rle import MaskCrop
from tpu_detection.data.augmentation import objects
from tpu_detection.data.augmentation.fit_canvas import FitCanvas
from tpu_detection.data.loading.examples import Example

MOSAIC_IMAGES = 4
_CENTRE_RANGE = (0.25, 0.75)
_PASTED_SHARE = 0.5


def mosaic(first: Example, others: Iterator[Example], fit: FitCanvas, room: int, rng: np.random.Generator) -> Example:
    """Split the canvas at a random point, and fill each quarter with a piece of an image at its usual scale.

    room: the most objects that the result may have. A piece that would bring more is left out, with its pixels.
    """
    height, width = fit.canvas
    row, column = (max(round(side * rng.uniform(*_CENTRE_RANGE)), 1) for side in fit.canvas)
    image, parts = objects.background(fit.inputs.mean, fit.canvas), list[Example]()
    # A negative length reaches up or left from the centre. The first image gets the largest quarter.
    for down, right in sorted(
        product((-row, height - row), (-column, width - column)), key=lambda q: -abs(q[0] * q[1])
    ):
        piece = fit.piece(next(others) if parts else first, (abs(down), abs(right)), rng)
        if parts and len(piece.boxes) > room:
            continue
        size, room = objects.size_of(piece), room - len(piece.boxes)
        top, left = row - size[0] * (down < 0), column - size[1] * (right < 0)
        parts.append(objects.framed(piece, top, left, image))
    return objects.joined(image, parts)


def copy_paste(example: Example, other: Example, fit: FitCanvas, room: int, rng: np.random.Generator) -> Example:
    """Paste about half of the objects of `other` on an example that fits its canvas, up to `room` objects in all."""
    size = objects.size_of(example)
    other = fit.piece(other, size, rng)
    count = min(max(rng.binomial(len(other.boxes), _PASTED_SHARE), 1), room - len(example.boxes))
    chosen = (rng.permutation(len(other.boxes)) < count) & np.array([each.pixels.any() for each in other.masks], bool)
    if not chosen.any():
        return example
    top, left = (int(rng.integers(free + 1)) for free in np.subtract(size, objects.size_of(other)))
    other = objects.selected(other, torch.from_numpy(chosen))
    image, covered = example.image.clone(), np.zeros(size, bool)
    for mask in other.masks:
        target = mask._replace(top=mask.top + top, left=mask.left + left)
        np.copyto(_under(image.numpy(), target), _under(other.image.numpy(), mask), where=mask.pixels)
        _under(covered, target)[mask.pixels] = True
    return objects.joined(image, [_uncovered(example, covered), objects.moved(other, top, left)])


def _uncovered(example: Example, covered: np.ndarray) -> Example:
    """Take the covered pixels out of the masks and boxes, and drop the objects of which too little shows."""
    boxes, masks, kept = example.boxes.clone(), list(example.masks), torch.ones(len(example.boxes), dtype=torch.bool)
    for index, mask in enumerate(masks):
        shown = mask.pixels & ~_under(covered, mask)
        if (after := np.count_nonzero(shown)) < (before := np.count_nonzero(mask.pixels)):
            masks[index] = MaskCrop.of(shown, mask.left, mask.top)
            boxes[index] = torch.tensor(masks[index].box)
            kept[index] = bool(after >= objects.LEAST_SHARE * before)
    return objects.selected(replace(example, boxes=boxes, masks=masks), kept)


def _under(pixels: np.ndarray, mask: MaskCrop) -> np.ndarray:
    left, top, right, bottom = mask.box
    return pixels[..., top:bottom, left:right]
