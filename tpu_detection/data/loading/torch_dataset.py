"""A user's own torch Dataset, which returns an image and a torchvision-style target."""

import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from tpu_detection.core.input_checks import check_image, check_target
from tpu_detection.core.records import Annotation, Record
from tpu_detection.core.rle import MaskCrop, from_pixels
from tpu_detection.data.identity.image_digests import pixel_digest, thumbnail
from tpu_detection.data.identity.label_digests import digest_of_arrays
from tpu_detection.data.loading.examples import Example
from tpu_detection.data.masks import mask_area
from tpu_detection.data.pixels.bands import Pixels
from tpu_detection.data.pixels.deep_images import write_bands
from tpu_detection.data.pixels.images import ImageReader, stored_pixels
from tpu_detection.errors import InputError

_ONE_AT_A_TIME: "WeakKeyDictionary[TorchDataset, threading.Lock]" = WeakKeyDictionary()
"""A Dataset is written for one thread, and may share an open file between items.

Each run has locks of its own, since a thread that hung in an earlier one never gives its lock back.
"""


class TorchDataset:
    """Checks every item as it is fetched, since the Dataset's own transforms may be random."""

    def __init__(
        self, dataset: Any, name: str, *, num_classes: int, masks: bool, num_keypoints: int | None, images: ImageReader
    ) -> None:
        self._dataset, self._name, self._images = dataset, name, images
        self._num_classes, self._masks, self._num_keypoints = num_classes, masks, num_keypoints
        self.digests: dict[int, bytes] = {}
        """The digest of each item that `outline` or `freeze` has read."""

    def example(self, record: Record) -> Example:
        """Fetch the item of a record that `outline` made."""
        image, target, crowd = self._checked(int(record.image_id))
        target = {key: value[~crowd] for key, value in target.items()}
        masks = map(MaskCrop.of, target["masks"].numpy()) if self._masks else None
        return Example(image, target["boxes"], target["labels"], masks, target.get("keypoints"))

    def outline(self, index: int, folder: Path) -> Record:
        """Return a record with the item's size and boxes. No file is written at its path."""
        return self._record(index, folder, *self._first_read(index))

    def freeze(self, index: int, folder: Path) -> Record:
        """Save the item's image, so that it always agrees with the labels that it is scored against."""
        image, target, crowd = self._first_read(index)
        record = self._record(index, folder, image, target, crowd)
        if len(image) in (1, 3):
            to_pil_image(image).save(record.path, compress_level=1)
        else:
            write_bands(record.path, image.permute(1, 2, 0).numpy())
        annotations = list(record.annotations)
        for i, annotation in enumerate(annotations):
            if self._masks:
                mask = from_pixels(target["masks"][i].numpy() != 0)
                annotations[i] = replace(annotation, segmentation=mask, area=mask_area(mask, *image.shape[1:]))
            if self._num_keypoints:
                annotations[i] = replace(annotation, keypoints=target["keypoints"][i].nan_to_num().double().numpy())
        return replace(record, annotations=tuple(annotations))

    def repeats(self) -> bool:
        """True if reading the items again gives the same digests, which it does not with an unseeded generator."""
        first = dict(self.digests)
        return all(self._first_read(index) and self.digests[index] == digest for index, digest in first.items())

    def _first_read(self, index: int) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        with seeded(index):
            image, target, crowd = self._checked(index)
        self.digests[index] = digest_of_arrays([image, crowd, *target.values()])
        return image, target, crowd

    def _record(self, index: int, folder: Path, image: Tensor, target: dict[str, Tensor], crowd: Tensor) -> Record:
        rows = zip(target["labels"].tolist(), target["boxes"].tolist(), crowd.tolist(), strict=True)
        annotations = tuple(
            Annotation(label, (x1, y1, x2, y2), (x2 - x1) * (y2 - y1), crowd=is_crowd)
            for label, (x1, y1, x2, y2), is_crowd in rows
        )
        suffix = "png" if len(image) in (1, 3) else "tif"
        path, pixels = folder / f"{self._name}_{index:08d}.{suffix}", image.permute(1, 2, 0).numpy()
        height, width = pixels.shape[:2]
        return Record(
            index, path, height, width, annotations, digests=(pixel_digest(pixels),), thumbnail=thumbnail(pixels)
        )

    def _with_empty_fields(self, target: Mapping[str, Any], image: Tensor) -> Mapping[str, Any]:
        """Fill in a target with only an `image_id`, which torchvision's CocoDetection gives for an empty image."""
        if not target.keys() <= {"image_id"}:
            return target
        masks = torch.zeros(0, *image.shape[1:], dtype=torch.uint8)
        empty = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64), "masks": masks}
        return empty | {"keypoints": torch.zeros(0, self._num_keypoints or 0, 3)}

    def _checked(self, index: int) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        name = f"{self._name}[{index}]"
        with _ONE_AT_A_TIME.setdefault(self, threading.Lock()):
            image, target = fetch(self._dataset, index, self._name)
        image = torch.tensor(self._images.convert(item_pixels(image, name, self._images), name)).permute(2, 0, 1)
        target = self._with_empty_fields(target, image)
        checked = check_target(
            target,
            image=name,
            size=(image.shape[1], image.shape[2]),
            num_classes=self._num_classes,
            masks=self._masks,
            num_keypoints=self._num_keypoints,
        )
        if (checked["labels"] == 0).any():
            raise InputError(
                f"{name} has an object with the label 0, which is the background. Number the classes from 1, "
                "and give an image without objects empty tensors."
            )
        count = len(checked["boxes"])
        crowd = torch.as_tensor(target.get("iscrowd", [0] * count)).bool()
        if crowd.shape != (count,):
            # torchvision's transforms drop boxes and leave `iscrowd` as it was.
            if crowd.any():
                raise InputError(
                    f"{name} has {count} boxes and {crowd.numel()} `iscrowd` values. Give one for each box."
                )
            crowd = torch.zeros(count, dtype=torch.bool)
        return image, checked, crowd


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for the block, so that random transforms repeat, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def fetch(dataset: Any, index: int, name: str) -> tuple[Any, Mapping[str, Any]]:
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise InputError(f"{name} is a {type(dataset).__name__}. Give a path, or a Dataset that can be indexed.")
    if not hasattr(dataset, "__len__") or len(dataset) == 0:
        raise InputError(f"{name} has no items. Check its __len__, and the folder that it reads.")
    item = dataset[index]
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Mapping)):
        raise InputError(f"{name}[{index}] is not (image, target). Return a dict of boxes and labels as the target.")
    return item[0], item[1]


def item_pixels(image: Any, name: str, images: ImageReader) -> Pixels:
    """Return an item's image with its values unscaled, as `read_stored` gives a file's."""
    if isinstance(image, Image.Image):
        return stored_pixels(image, keep_alpha=images.channels not in (1, 3))
    if not (isinstance(image, Tensor) and image.dim() == 3 and not image.is_floating_point()):
        check_image(image, name, unit_range=(0, 1) in (images.ranges or {}).get("float", ()))
    image = image.as_subclass(Tensor).detach().cpu()
    if image.is_floating_point() and not images.ranges and -4 < image.min() < -0.5 and image.max() < 4:
        raise InputError(
            f"{name} has pixels down to {image.min():.2f}, but the range is 0 to 1. Remove Normalize from the "
            "transforms: the model normalises. If the values are as measured, set data.pixel_range."
        )
    return (image.float() if image.is_floating_point() else image).permute(1, 2, 0).numpy()
