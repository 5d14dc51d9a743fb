"""Training examples, as they are before augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_detection.core.records import Annotation, Box, Record, Tile
from tpu_detection.core.rle import MaskCrop
from tpu_detection.data.masks import decode_crop
from tpu_detection.data.pixels.images import ImageReader
from tpu_detection.data.reading.problems import show_size
from tpu_detection.errors import InputError

_RGB = ImageReader()


@dataclass
class Example:
    """A training image and its N objects. Coordinates are in the image's pixels."""

    image: Tensor
    """[channels, height, width] of uint8."""
    boxes: Tensor
    """[N, 4] of x1, y1, x2, y2."""
    labels: Tensor
    """[N] integers, which count from 1."""
    masks: Any = None
    """[N, height, width] of 0 and 1, if the model has masks.

    Built-in transforms get an iterable of `MaskCrop` instead, which is far smaller, and may be good for one pass only.
    """
    keypoints: Tensor | None = None
    """[N, keypoints, 3] of x, y and visibility, if the model has keypoints."""


@dataclass
class _LazyMasks(Sequence[MaskCrop]):
    """Decodes a mask when it is asked for, so that a crop pays only for the objects that it shows."""

    objects: Sequence[Annotation]
    height: int
    width: int

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, index: Any) -> Any:
        return decode_crop(self.objects[index], self.height, self.width)


def training_objects(record: Record) -> list[Annotation]:
    """Return the objects that are not crowds. As in torchvision, crowds matter only in scoring."""
    return [each for each in record.annotations if not each.crowd]


def read_pixels(record: Record, images: ImageReader) -> np.ndarray:
    """Read the whole image, which must still have the size that its labels were made for."""
    pixels, size = images.read(record.path), record.whole if isinstance(record, Tile) else (record.height, record.width)
    if pixels.shape[:2] != size:
        found = show_size((pixels.shape[0], pixels.shape[1]))
        raise InputError(f"{record.path} is now {found}, but its labels are for {show_size(size)}. Restore it.")
    return pixels


def load_example(record: Record, *, masks: bool, num_keypoints: int | None, images: ImageReader = _RGB) -> Example:
    objects, pixels = training_objects(record), read_pixels(record, images)
    whole = pixels.shape[:2]
    crops: Sequence[MaskCrop] = _LazyMasks(objects, whole[0], whole[1])
    boxes = [each.box for each in objects]
    if isinstance(record, Tile):
        pixels = pixels[record.top : record.top + record.height, record.left : record.left + record.width]
        if masks:
            crops = [_within(crop, record) for crop in crops]
            boxes = [_visible_box(box, crop, record) for box, crop in zip(boxes, crops, strict=True)]
    keypoints = None
    if num_keypoints:
        keypoints = torch.zeros(len(objects), num_keypoints, 3)
        for row, each in zip(keypoints, objects, strict=True):
            if each.keypoints is not None:
                row.copy_(torch.tensor(each.keypoints))
    return Example(
        image=torch.tensor(pixels).permute(2, 0, 1),
        boxes=torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4),
        labels=torch.tensor([each.label for each in objects], dtype=torch.int64),
        masks=crops if masks else None,
        keypoints=keypoints,
    )


def _within(crop: MaskCrop, tile: Tile) -> MaskCrop:
    top, left = crop.top - tile.top, crop.left - tile.left
    rows, columns = slice(max(-top, 0), max(tile.height - top, 0)), slice(max(-left, 0), max(tile.width - left, 0))
    return MaskCrop.of(crop.pixels[rows, columns], max(left, 0), max(top, 0))


def _visible_box(box: Box, crop: MaskCrop, tile: Tile) -> Box:
    """Shrink a box at the tile's edge to the part of its mask that the tile shows. An empty one is dropped later."""
    if min(box[:2]) > 0 and box[2] < tile.width and box[3] < tile.height:
        return box
    return crop.box
