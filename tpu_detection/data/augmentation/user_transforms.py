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
        try:
            return _checked(result, example, self._class_count)
        except InputError as error:
            name = type(self._transform).__name__
            raise InputError(f"The transform {name} returned an example that cannot be used. {error}") from None


def _checked(result: Any, before: Example, class_count: int) -> Example:
    if not isinstance(result, Example):
        raise InputError(f"It is a {type(result).__name__}. Return a tpu_detection.Example.")
    fields = {key: _tensor(value, key) for key, value in vars(result).items() if value is not None}
    image, channels = fields.pop("image", torch.empty(0)), len(before.image)
    if image.dtype != torch.uint8 or image.dim() != 3 or len(image) != channels or not image.numel():
        raise InputError(
            f"Its image is {image.dtype} of shape {list(image.shape)}. Return uint8 of shape "
            f"[{channels}, height, width], and do not normalise it: the model does that."
        )
    target = check_target(
        fields,
        image="the example",
        size=(image.shape[1], image.shape[2]),
        num_classes=class_count + 1,
        masks=before.masks is not None,
        num_keypoints=None if before.keypoints is None else before.keypoints.shape[1],
    )
    boxes = target["boxes"]
    if (target["labels"] == 0).any():
        raise InputError("An object has the label 0, which is the background. Count labels from 1.")
    if len(outside := boxes[~_is_visible(boxes, image)]):
        raise InputError(
            f"The box {outside[0].tolist()} lies outside its image of shape {list(image.shape)}. Move the boxes with "
            "the pixels, and drop the objects that leave the image."
        )
    # A crop can leave a sliver in the corner, but that one starts at the image's edges.
    if len(boxes) and boxes.max() <= 1 and (boxes[:, :2] > 0).any():
        raise InputError(
            f"Its boxes, such as {boxes[0].tolist()}, all lie within 0..1, so they seem to be normalised. Return "
            "them in pixels: multiply x by the image's width and y by its height."
        )
    masks = map(MaskCrop.of, target["masks"].numpy()) if "masks" in target else None
    return Example(image.as_subclass(Tensor), boxes, target["labels"], masks, target.get("keypoints"))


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
        raise InputError(
            f"Its field '{name}' is not an array of numbers ({error}). Return a tensor or a NumPy array."
        ) from None
