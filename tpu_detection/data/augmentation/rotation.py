"""Rotate an example about its centre and shift it, within its own frame."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from tpu_detection.core.canvas import Size
from tpu_detection.core.rle import MaskCrop
from tpu_detection.data.augmentation import objects
from tpu_detection.data.loading.examples import Example


def shifted(example: Example, down: int, right: int, fill: Sequence[float]) -> Example:
    """Shift by whole pixels, which needs no resampling. `fill` is the colour of what comes into view, in 0..1."""
    height, width = objects.size_of(example)
    part = objects.cropped(example, max(-down, 0), max(-right, 0), (height - abs(down), width - abs(right)))
    return objects.framed(part, max(down, 0), max(right, 0), objects.background(fill, (height, width)))


def rotated(example: Example, degrees: float, down: int, right: int, fill: Sequence[float]) -> Example:
    """Rotate clockwise, then shift.

    A box becomes that of the rotated mask. Without one it becomes that of the rotated ellipse that it held, since the
    box round its corners would be too large for any object but a rectangle.
    """
    size, cos, sin = objects.size_of(example), math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    turn, centre = np.array([[cos, sin], [-sin, cos]]), np.array(size[::-1]) / 2
    offset = centre + np.array([right, down]) - centre @ turn  # A point x, y goes to point @ turn + offset.
    colours = objects.background(fill, (1, 1)).flatten().tolist()
    bands = [_warped(*each, turn, offset, size) for each in zip(example.image.numpy(), colours, strict=True)]

    corners = example.boxes.numpy().reshape(-1, 2, 2)
    centres, radii = corners.mean(1) @ turn + offset, np.sqrt(((corners[:, 1] - corners[:, 0]) / 2) ** 2 @ turn**2)
    boxes, masks, keypoints = np.hstack([centres - radii, centres + radii]), None, None
    if example.masks is not None:
        masks = [_rotated_mask(each, turn, offset) for each in example.masks]
        boxes = np.array([each.box for each in masks]).reshape(-1, 4)
    if example.keypoints is not None:
        keypoints = example.keypoints.clone()
        keypoints[..., :2] = torch.from_numpy(keypoints[..., :2].numpy() @ turn + offset)
    image = torch.from_numpy(np.stack(bands))
    return objects.clipped(Example(image, torch.from_numpy(boxes).float(), example.labels, masks, keypoints))


def _rotated_mask(mask: MaskCrop, turn: np.ndarray, offset: np.ndarray) -> MaskCrop:
    if not mask.pixels.size:
        return mask
    left, top, right, bottom = mask.box
    corners = np.array([(left, top), (right, top), (left, bottom), (right, bottom)]) @ turn + offset
    start = np.floor(corners.min(0)).astype(int)
    width, height = (np.ceil(corners.max(0)).astype(int) - start).tolist()
    pixels = _warped(mask.pixels.view(np.uint8), 0, turn, corners[0] - start, (height, width), Image.Resampling.NEAREST)
    return MaskCrop.of(pixels, int(start[0]), int(start[1]))


def _warped(
    band: np.ndarray,
    fill: int,
    turn: np.ndarray,
    offset: np.ndarray,
    size: Size,
    resample: Image.Resampling = Image.Resampling.BILINEAR,
) -> np.ndarray:
    inverse = np.column_stack([turn, -turn @ offset]).ravel().tolist()
    image = Image.fromarray(np.ascontiguousarray(band))
    return np.asarray(image.transform(size[::-1], Image.Transform.AFFINE, inverse, resample, fillcolor=fill))
