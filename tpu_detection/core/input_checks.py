"""Check torchvision-style images and targets on the host. On XLA a bad value raises nothing and trains garbage."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tpu_detection.backend import host_of
from tpu_detection.core.canvas import Size
from tpu_detection.errors import InputError

# Jitter and resizing overshoot 1 a little; an image in 0..255 overshoots it by far.
_BRIGHTEST_PLAUSIBLE = 16.0
_STRAYS = 0.01
"""The share of an image's values that may lie far outside its range, as those of dead pixels do."""


def on_host(tensor: Tensor) -> Tensor:
    """Return a plain tensor (no tv_tensor) that can be read without compiling anything."""
    return tensor.to(host_of(tensor.device)).as_subclass(Tensor)


def to_host(values: Any) -> Any:
    """Move targets, or any nest of tensors, off a TPU, as the model's detections are. Other devices keep theirs.

    It compiles nothing. `metric.update(model(images), to_host(targets))` works on every device.
    """
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(host_of(tensor.device)), values)


def check_image(image: Any, name: str, *, unit_range: bool = True) -> None:
    """Raise InputError unless this is a usable image. With `unit_range`, float pixels must lie in 0..1."""
    if not isinstance(image, Tensor):
        raise InputError(
            f"{name} is a {type(image).__name__}, not a tensor. Convert it with torchvision.transforms.v2.ToImage()."
        )
    if image.dim() != 3 or 0 in image.shape or (image.shape[2] <= 4 < image.shape[0]):
        raise InputError(
            f"{name} has shape {list(image.shape)}. Pass a list of images, each [channels, height, width]."
        )
    if image.dtype == torch.uint8:
        return
    if not image.is_floating_point():
        raise InputError(f"{name} is {image.dtype}. Pass floats in 0..1, or uint8 in 0..255.")
    values = on_host(image).detach().abs()
    brightest = values.max()
    if not brightest.isfinite():
        raise InputError(f"{name} has NaN or infinite pixels. Check the transforms that produced it.")
    if unit_range and brightest > _BRIGHTEST_PLAUSIBLE and (values > _BRIGHTEST_PLAUSIBLE).float().mean() > _STRAYS:
        raise InputError(f"{name} has floats up to {brightest:.0f}, but they should lie in 0..1. Divide them by 255.")


def check_target(
    target: Any, *, image: str, size: Size, num_classes: int | None, masks: bool, num_keypoints: int | None
) -> dict[str, Tensor]:
    """Check a target, and return the fields that the model trains on as plain host tensors.

    image: how errors name the image. num_keypoints: None for a model without keypoints, 0 for any number.
    """
    if not isinstance(target, Mapping):
        raise InputError(f"The target of {image} is a {type(target).__name__}. Pass a dict with 'boxes' and 'labels'.")
    if "class_labels" in target and "labels" not in target:
        raise InputError(
            f"The target of {image} is in transformers' form. Pass 'boxes' as x1, y1, x2, y2 in pixels, and 'labels' "
            "as its class_labels + 1."
        )
    boxes = _field(target, "boxes", image, None, (4,)).float()
    box_format = getattr(getattr(target["boxes"], "format", None), "name", "XYXY")
    if box_format != "XYXY":
        raise InputError(f"The boxes of {image} are {box_format}. Add v2.ConvertBoundingBoxFormat('XYXY').")
    _check_boxes(boxes, image)

    checked = {"boxes": boxes, "labels": _field(target, "labels", image, len(boxes), ())}
    _check_labels(checked["labels"], image, num_classes)
    if masks:
        checked["masks"] = _field(target, "masks", image, len(boxes), size)
        _check_masks(checked["masks"], image)
    if num_keypoints is not None:
        checked["keypoints"] = _field(target, "keypoints", image, len(boxes), (num_keypoints or None, 3)).float()
        _check_keypoints(checked["keypoints"], image)
    return checked


def check_foreground(labels: Sequence[Tensor]) -> None:
    """Refuse the label 0. It would train as background, and usually means that classes were counted from 0."""
    for index, own in enumerate(labels):
        if (own == 0).any():
            raise InputError(
                f"The target of image {index} has the label 0, and 0 is the background: number classes from 1, and "
                "give an image without objects empty tensors."
            )


def _field(target: Mapping[str, Any], key: str, image: str, count: int | None, each: Sequence[int | None]) -> Tensor:
    """Return target[key], after checking that its shape is [count, *each]. None stands for any length."""
    if key not in target:
        raise InputError(f"The target of {image} has no '{key}', which this model trains on. It has {list(target)}.")
    if not isinstance(target[key], Tensor):
        raise InputError(f"The {key} of {image} are a {type(target[key]).__name__}. Convert them with torch.as_tensor.")
    value = on_host(target[key]).detach()
    if value.numel() == 0 and not count:
        return value.new_zeros(0, *(length or 0 for length in each))
    wanted = (count, *each)
    if value.dim() != len(wanted) or any(
        want not in (None, has) for want, has in zip(wanted, value.shape, strict=True)
    ):
        shape = ", ".join("N" if length is None else str(length) for length in wanted)
        meaning = {
            "boxes": "x1, y1, x2, y2 for each object",
            "labels": "one for each box",
            "masks": "one for each box, of the image's own height and width",
            "keypoints": "x, y and visibility for each box and each of the model's keypoints",
        }[key]
        raise InputError(f"The {key} of {image} have shape {list(value.shape)}, but must be [{shape}]: {meaning}.")
    return value


def _check_boxes(boxes: Tensor, image: str) -> None:
    if (bad := _first(~boxes.isfinite().all(1))) is not None:
        raise InputError(
            f"Box {bad} of {image} is {boxes[bad].tolist()}, with a NaN or infinite value. Fix or drop it."
        )
    if (bad := _first((boxes[:, 2:] <= boxes[:, :2]).any(1))) is not None:
        inverted = bool((boxes[bad, 2:] < boxes[bad, :2]).any())
        advice = "Drop it, for instance with torchvision.transforms.v2.SanitizeBoundingBoxes."
        if inverted:
            advice = "After a flip, swap x1 with x2, or y1 with y2."
        if inverted and (boxes[:, 2:] > 0).all():
            advice += " If boxes are xywh, convert them with torchvision.ops.box_convert(boxes, 'xywh', 'xyxy')."
        raise InputError(
            f"Box {bad} of {image} is {boxes[bad].tolist()}, which is {'inverted' if inverted else 'empty'}: a box "
            f"is (x1, y1, x2, y2) with positive width and height. {advice}"
        )


def _check_labels(labels: Tensor, image: str, num_classes: int | None) -> None:
    if labels.numel() and (labels.is_floating_point() or labels.dtype == torch.bool):
        raise InputError(f"The labels of {image} are {labels.dtype}. Pass integers, as torch.int64.")
    limit = num_classes or torch.iinfo(torch.int32).max
    if (bad := _first((labels.long() < 0) | (labels.long() >= limit))) is not None:
        raise InputError(
            f"Object {bad} of {image} has the label {int(labels[bad])}, but with num_classes={limit} labels run from "
            f"1 to {limit - 1}. Fix the label, or raise num_classes, which counts the background too."
        )


def _check_masks(masks: Tensor, image: str) -> None:
    if masks.dtype == torch.bool or masks.numel() == 0:
        return
    low, high = masks.aminmax()
    if not (low >= 0 and high <= 1):
        raise InputError(
            f"The masks of {image} hold values from {low.item()} to {high.item()}. Pass one mask of 0 and 1 for each "
            "object, for instance masks > 0."
        )


def _check_keypoints(keypoints: Tensor, image: str) -> None:
    broken = (keypoints[..., 2] != 0) & ~keypoints.isfinite().all(2)
    if (bad := _first(broken.any(1))) is not None:
        raise InputError(f"Object {bad} of {image} has a NaN or infinite keypoint. Give unknown ones visibility 0.")


def _first(flags: Tensor) -> int | None:
    return int(flags.nonzero()[0]) if flags.any() else None


def check_class_names(classes: Sequence[str] | None) -> None:
    if classes is None:
        return
    if isinstance(classes, str) or not classes or not all(isinstance(name, str) for name in classes):
        raise InputError(f"classes is {classes!r}. Give a list of names, such as ['cat', 'dog'].")
    if classes[0].strip("_").lower() == "background":
        raise InputError(f"classes starts with {classes[0]!r}. Leave it out: classes[0] names label 1.")
