"""Turn torchvision's lists of images and targets into padded batches."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tpu_detection.core.canvas import Size
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError


def pad_images(images: Sequence[Tensor], canvas: Size) -> ImageBatch:
    """Stack resized images, [C, h, w] each, in the top left corner of a canvas."""
    sizes = torch.tensor([image.shape[-2:] for image in images], dtype=torch.int32, device=images[0].device)
    return ImageBatch(_stack(images, (images[0].shape[0], *canvas), images[0].dtype), sizes)


def pad_targets(targets: Sequence[Mapping[str, Tensor]], slots: int, raster: Size | None = None) -> Instances:
    """Stack targets whose keys and values are those of `Instances`, without the batch axis and `valid`.

    raster: the size that masks are padded to. Needed when they differ in size.
    """
    most = max(len(target["boxes"]) for target in targets)
    if most > slots:
        raise InputError(f"An image has {most} objects, but there are only {slots} slots. Use more slots.")

    def field(key: str, dtype: torch.dtype, shape: Sequence[int] | None = None) -> Tensor | None:
        if key not in targets[0]:
            return None
        values = [target[key] for target in targets]
        return _stack(values, (slots, *(shape or values[0].shape[1:])), dtype)

    boxes = [target["boxes"] for target in targets]
    return Instances(
        boxes=_stack(boxes, (slots, 4), torch.float32),
        valid=_stack([each.new_ones(len(each)) for each in boxes], (slots,), torch.bool),
        labels=field("labels", torch.int32),
        masks=field("masks", torch.uint8, raster),
        mask_windows=field("mask_windows", torch.float32),
        keypoints=field("keypoints", torch.float32),
    )


def with_slots(targets: Instances, slots: int) -> Instances:
    """Return the same objects padded to `slots`, which must not be fewer than they have."""
    if targets.valid.shape[1] == slots:
        return targets
    return Instances._make(
        None if field is None else _stack(list(field), (slots, *field.shape[2:]), field.dtype) for field in targets
    )


def _stack(tensors: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    stacked = torch.zeros(len(tensors), *shape, dtype=dtype, device=tensors[0].device)
    for row, tensor in enumerate(tensors):
        stacked[row][tuple(slice(length) for length in tensor.shape)] = tensor
    return stacked
