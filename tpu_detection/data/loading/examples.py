"""Training examples, as they are before augmentation."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tpu_detection.core.records import Annotation, Record
from tpu_detection.data.bands import to_array
from tpu_detection.data.images import load_pixels
from tpu_detection.data.masks import MaskCrop, decode_crop


class Example(NamedTuple):
    image: Tensor
    """[C, h, w] uint8."""
    boxes: Tensor
    labels: Tensor
    masks: Iterable[MaskCrop] | None = None
    """They may be decoded one at a time, so iterate only once."""
    keypoints: Tensor | None = None


def training_objects(record: Record) -> list[Annotation]:
    """Crowds only excuse detections in scoring; torchvision does not train on them either."""
    return [each for each in record.annotations if not each.crowd]


def load_example(record: Record, *, masks: bool, num_keypoints: int | None, channels: int = 3) -> Example:
    objects = training_objects(record)
    keypoints = None
    if num_keypoints:
        keypoints = torch.zeros(len(objects), num_keypoints, 3)
        for row, each in zip(keypoints, objects, strict=True):
            if each.keypoints is not None:
                row.copy_(torch.tensor(each.keypoints))
    return Example(
        image=torch.tensor(to_array(load_pixels(record.path, channels), channels)).permute(2, 0, 1),
        boxes=torch.tensor([each.box for each in objects], dtype=torch.float32).reshape(-1, 4),
        labels=torch.tensor([each.label for each in objects], dtype=torch.int64),
        masks=(decode_crop(each, record.height, record.width) for each in objects) if masks else None,
        keypoints=keypoints,
    )
