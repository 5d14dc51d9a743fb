"""Cut, move and join examples, so that their boxes, masks and keypoints follow the pixels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from tpu_detection.core.canvas import Size
from tpu_detection.core.rle import MaskCrop
from tpu_detection.data.loading.examples import Example

LEAST_SHARE = 0.2
"""An object that is cut or covered keeps its label if this share of it still shows."""
_LEAST_SIDE = 2
"""A cut that leaves fewer pixels across leaves a sliver."""


def background(colour: Sequence[float], size: Size) -> Tensor:
    """Return an image of one colour, which is given in 0..1."""
    values = (torch.tensor(colour) * 255).round().clamp(0, 255).byte()
    return values[:, None, None].repeat(1, *size)


def size_of(example: Example) -> Size:
    return example.image.shape[1], example.image.shape[2]


def selected(example: Example, kept: Tensor) -> Example:
    """Return the example with only the objects that the boolean `kept` marks."""
    masks, rows = example.masks, np.flatnonzero(kept.numpy()).tolist()
    if isinstance(masks, Sequence):  # The masks of a record are decoded only if they are asked for.
        masks = [masks[index] for index in rows]
    elif masks is not None:
        masks = list(compress(masks, kept.tolist()))
    if len(rows) == len(kept):
        return replace(example, masks=masks)
    keypoints = None if example.keypoints is None else example.keypoints[kept]
    return Example(example.image, example.boxes[kept], example.labels[kept], masks, keypoints)


def joined(image: Tensor, parts: Sequence[Example]) -> Example:
    """Return `image` with the objects of all `parts`."""
    masks = None if parts[0].masks is None else [mask for each in parts for mask in each.masks]
    keypoints = [each.keypoints for each in parts if each.keypoints is not None]
    boxes, labels = torch.cat([each.boxes for each in parts]), torch.cat([each.labels for each in parts])
    return Example(image, boxes, labels, masks, torch.cat(keypoints) if keypoints else None)


def moved(example: Example, down: int, right: int) -> Example:
    """Move the objects, and not the pixels."""
    masks, keypoints = example.masks, example.keypoints
    if masks is not None:
        masks = [MaskCrop(pixels, top + down, left + right) for pixels, top, left in masks]
    if keypoints is not None:
        keypoints = keypoints + torch.tensor([right, down, 0]) * (keypoints[..., 2:] > 0)
    return replace(example, boxes=example.boxes + torch.tensor([right, down] * 2), masks=masks, keypoints=keypoints)


def framed(example: Example, top: int, left: int, frame: Tensor) -> Example:
    """Draw the example on the larger image `frame`, in place."""
    height, width = size_of(example)
    frame[:, top : top + height, left : left + width] = example.image
    keypoints = None if example.keypoints is None else visible(example.keypoints, (height, width))
    return moved(replace(example, image=frame, keypoints=keypoints), top, left)


def cropped(example: Example, top: int, left: int, size: Size, keep_slivers: bool = False) -> Example:
    image = example.image[:, top : top + size[0], left : left + size[1]]
    boxes = example.boxes.numpy() - (left, top, left, top)
    touched = selected(example, torch.from_numpy(((boxes[:, 2:] > 0) & (boxes[:, :2] < size[::-1])).all(1)))
    return clipped(replace(moved(touched, -top, -left), image=image), keep_slivers)


def clipped(example: Example, keep_slivers: bool = False) -> Example:
    """Cut the objects at the image's edges, and drop those of which too little is left.

    A cut object's box is that of its mask, if it has one. An object larger than the image need only fill a share of it.
    """
    height, width = size_of(example)
    whole = example.boxes.numpy()
    boxes = whole.clip(0, np.array([width, height] * 2, whole.dtype))
    is_cut = (boxes != whole).any(1)
    before, after = ((each[:, 2:] - each[:, :2]).prod(1) for each in (whole, boxes))
    masks = None if example.masks is None else list(example.masks)
    for index in np.flatnonzero(after > 0) if masks else ():
        assert masks is not None
        pixels, top, left = masks[index]
        inside = pixels[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
        if is_cut[index] or inside.shape != pixels.shape:
            masks[index] = MaskCrop.of(inside, max(left, 0), max(top, 0))
            boxes[index], is_cut[index] = masks[index].box, True
            before[index], after[index] = np.count_nonzero(pixels), np.count_nonzero(inside)
    sides = (boxes[:, 2:] - boxes[:, :2]).min(1)
    is_sliver = (after < LEAST_SHARE * np.minimum(before, height * width)) | (sides < _LEAST_SIDE)
    keypoints = None if example.keypoints is None else visible(example.keypoints, (height, width))
    cut = Example(example.image, torch.from_numpy(boxes), example.labels, masks, keypoints)
    return selected(cut, torch.from_numpy((sides > 0) & (keep_slivers | ~(is_cut & is_sliver))))


def visible(keypoints: Tensor, size: Size) -> Tensor:
    """Zero the keypoints that are hidden or outside an image of that size."""
    points = keypoints[..., :2]
    # The slack keeps a point on the image's edge from being lost to rounding.
    inside = ((points > -1e-3) & (points < torch.tensor(size[::-1]) + 1e-3)).all(dim=-1, keepdim=True)
    return torch.where(inside & (keypoints[..., 2:] > 0), keypoints, 0.0)
