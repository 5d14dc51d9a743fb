"""Run the transforms that a user passes to `train`, and check what they return."""

import threading
from collections.abc import Sequence
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tpu_detection.core.input_checks import check_target
from tpu_detection.core.rle import MaskCrop
from tpu_detection.data.augmentation.transform import Transform
from tpu_detection.data.loading.examples import Example
from tpu_detection.errors import InputError

_LOCKS: "WeakKeyDictionary[UserTransform, threading.Lock]" = WeakKeyDictionary()
"""A transform may keep state during a call. The locks live here, because a lock cannot be sent to a worker."""


def checked_transforms(transforms: Any) -> list[Transform]:
    listed = list(transforms) if isinstance(transforms, list | tuple) else [transforms]
    for each in listed:
        if not isinstance(each, Transform):
            raise InputError(f"transforms holds {each!r}. Pass instances of a subclass of tpu_detection.Transform.")
        if not isinstance(count := each.extra_examples, int) or count < 0:
            raise InputError(f"{type(each).__name__}.extra_examples is {count!r}. Set it to a whole number, 0 or more.")
    return listed


class UserTransform(Transform):
    """Gives a user's transform copies of its examples, with whole masks, from one thread at a time."""

    def __init__(self, transform: Transform, class_count: int) -> None:
        self._transform, self._class_count, self.extra_examples = transform, class_count, transform.extra_examples

    def __call__(self, example: Example, more: Sequence[Example], rng: np.random.Generator, step: int) -> Example:
        given, others = _unpacked(example), list(map(_unpacked, more))
        with _LOCKS.setdefault(self, threading.Lock()):
            result = self._transform(given, others, rng, step)
        return self._checked(result, example)

    def _checked(self, result: Any, before: Example) -> Example:
        name = f"the result of the transform {type(self._transform).__name__}"
        if not isinstance(result, Example):
            raise InputError(f"Return a tpu_detection.Example: {name} is a {type(result).__name__}.")
        fields = {key: _tensor(value, f"'{key}' of {name}") for key, value in vars(result).items() if value is not None}
        image, channels = fields.pop("image", torch.empty(0)), len(before.image)
        if image.dtype != torch.uint8 or image.dim() != 3 or len(image) != channels or not image.numel():
            raise InputError(
                f"The image of {name} is {image.dtype} of shape {list(image.shape)}. Return uint8 of shape "
                f"[{channels}, height, width], and do not normalise it: the model does that."
            )
        target = check_target(
            fields,
            image=name,
            size=(image.shape[1], image.shape[2]),
            num_classes=self._class_count + 1,
            masks=before.masks is not None,
            num_keypoints=None if before.keypoints is None else before.keypoints.shape[1],
        )
        if (target["labels"] == 0).any():
            raise InputError(f"An object of {name} has the label 0, which is the background. Labels count from 1.")
        if len(outside := target["boxes"][~_is_visible(target["boxes"], image)]):
            raise InputError(
                f"The box {outside[0].tolist()} of {name} lies outside its image of shape {list(image.shape)}. Move "
                "the boxes with the pixels, and drop the objects that leave the image."
            )
        masks = map(MaskCrop.of, target["masks"].numpy()) if "masks" in target else None
        return Example(image.as_subclass(Tensor), target["boxes"], target["labels"], masks, target.get("keypoints"))


def _unpacked(example: Example) -> Example:
    """Return a copy with whole masks. It leaves out the objects that the image does not show, as a tile may have."""
    kept, masks = _is_visible(example.boxes, example.image), None
    if example.masks is not None:
        masks = torch.zeros(int(kept.sum()), *example.image.shape[1:], dtype=torch.uint8)
        for mask, (pixels, top, left) in zip(masks.numpy(), compress(example.masks, kept), strict=True):
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    keypoints = None if example.keypoints is None else example.keypoints[kept]
    return Example(example.image.clone(), example.boxes[kept], example.labels[kept], masks, keypoints)


def _is_visible(boxes: Tensor, image: Tensor) -> Tensor:
    extent = torch.tensor([image.shape[2], image.shape[1]])
    return (boxes[:, 2:].minimum(extent) > boxes[:, :2].clamp(min=0)).all(1)


def _tensor(value: Any, name: str) -> Tensor:
    try:
        return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}). Return a tensor or a NumPy array.") from None
