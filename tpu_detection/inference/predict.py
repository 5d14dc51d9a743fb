"""Detect objects in images from Python."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask
from torch import Tensor, nn

from tpu_detection.core.input_checks import check_image
from tpu_detection.core.records import Detection, KeypointSchema
from tpu_detection.data.bands import Pixels, to_array, to_bytes, to_picture
from tpu_detection.data.images import load_image, load_pixels
from tpu_detection.data.training_data import check_class_names
from tpu_detection.errors import InputError
from tpu_detection.evaluation.drawing import draw
from tpu_detection.inference.image_files import find_images
from tpu_detection.inference.sources import open_detector
from tpu_detection.models.detector import Detector


@dataclass(frozen=True)
class Prediction:
    """One image's detections, best first, in its own pixels."""

    path: Path | None
    """None for an image that was passed in memory."""
    boxes: np.ndarray
    """[N, 4] of x1, y1, x2, y2."""
    scores: np.ndarray
    labels: np.ndarray
    names: np.ndarray
    _detections: Sequence[Detection] = field(repr=False)
    _source: Path | Pixels = field(repr=False)
    _classes: Sequence[str] = field(repr=False)
    _schema: KeypointSchema | None = field(repr=False)
    _mask_size: tuple[int, int] | None = field(repr=False)

    @property
    def masks(self) -> np.ndarray | None:
        """[N, height, width] bool, decoded at each access. None for a model without masks."""
        if self._mask_size is None:
            return None
        return np.array([coco_mask.decode(each.mask) for each in self._detections], bool).reshape(-1, *self._mask_size)

    @property
    def keypoints(self) -> np.ndarray | None:
        """[N, K, 3] of x, y and score. None for a model without keypoints."""
        if self._schema is None:
            return None
        return np.array([each.keypoints for each in self._detections]).reshape(-1, len(self._schema.names), 3)

    def draw(self) -> Image.Image:
        """The image with its detections."""
        image = load_image(self._source) if isinstance(self._source, Path) else to_picture(self._source)
        return draw(image, self._detections, self._classes, self._schema)


def predict(
    model: nn.Module | str | os.PathLike[str],
    sources: Any,
    *,
    score_threshold: float = 0.5,
    classes: Sequence[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> list[Prediction]:
    """Detect objects, and return one result for each image, in order.

    model: a run folder, an export, or a model, which is moved to the device.
    sources: a path, folder or glob, a PIL image, an RGB array [h, w, channels], a tensor [channels, h, w], or a list
        of them. Floats are in 0..1.
    classes: the names of labels 1, 2 and so on, for a model that has not been through `train` or `load`.
    """
    if not 0 <= score_threshold <= 1:
        raise InputError(f"score_threshold is {score_threshold}. Give a number from 0 to 1, such as 0.5.")
    check_class_names(classes)
    images = [
        image for each in (sources if isinstance(sources, list | tuple) else [sources]) for image in _images(each)
    ]
    with _keeping_threshold(model):
        ready = open_detector(
            model,
            device=device,
            precision=precision,
            classes=classes,
            score_threshold=score_threshold,
            one_image_a_chip=True,
            names_optional=True,
        )

        def read(index: int) -> tuple[tuple[int, tuple[int, int]], np.ndarray]:
            image = images[index]
            pixels = load_pixels(image, ready.channels) if isinstance(image, Path) else image
            array = to_array(pixels, ready.channels, f"Image {index}")
            return (index, (array.shape[0], array.shape[1])), array

        own = list(ready.predictor().predict(map(read, ready.hosts.share(range(len(images))))))
    results = []
    for (index, size), found in sorted(
        (each for share in ready.hosts.gather(own) for each in share), key=itemgetter(0)
    ):
        source, kept = images[index], [each for each in found if each.score > score_threshold]
        labels = np.array([each.label for each in kept], np.int64)
        results.append(
            Prediction(
                source if isinstance(source, Path) else None,
                np.array([each.box for each in kept], np.float32).reshape(-1, 4),
                np.array([each.score for each in kept], np.float32),
                labels,
                np.array(ready.classes)[labels - 1],
                kept,
                source,
                ready.classes,
                ready.keypoints,
                size if ready.task == "mask" else None,
            )
        )
    return results


@contextmanager
def _keeping_threshold(model: object) -> Iterator[None]:
    earlier = model.score_threshold if isinstance(model, Detector) else 0
    try:
        yield
    finally:
        if isinstance(model, Detector):
            model.score_threshold = earlier


def _images(source: Any) -> Sequence[Path | Pixels]:
    if isinstance(source, str | os.PathLike):
        paths, faults = find_images([os.fspath(source)])
        if faults:
            raise InputError("\n".join(faults.values()))
        return paths
    if isinstance(source, Image.Image):
        upright = ImageOps.exif_transpose(source)
        return [np.atleast_3d(to_bytes(np.asarray(upright))) if upright.mode[0] in "IF" else upright]
    if isinstance(source, np.ndarray):
        if source.ndim not in (2, 3) or (source.ndim == 3 and source.shape[0] <= 4 < source.shape[2]):
            raise InputError(
                f"An array has shape {list(source.shape)}. Pass [height, width, channels], or a list of them."
            )
        source = torch.from_numpy(np.atleast_3d(source).copy()).permute(2, 0, 1)
    if not isinstance(source, Tensor):
        raise InputError(f"An image is a {type(source).__name__}. Pass paths, PIL images, arrays or tensors.")
    images = list(source) if source.dim() == 4 else [source]
    for image in images:
        check_image(image, "An image")
    return [
        (each.float() if each.is_floating_point() else each).detach().cpu().permute(1, 2, 0).numpy() for each in images
    ]
