"""The crops that come before the resize: the zoom-out and IoU crop of SSD, and DETR's random crop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torchvision.ops import box_iou

from tpu_detection.core.specs import InputSpec
from tpu_detection.data.augmentation import objects
from tpu_detection.data.augmentation.fit_canvas import shrunk
from tpu_detection.data.augmentation.transform import Transform
from tpu_detection.data.loading.examples import Example

_MOST_ZOOM = 4.0
_LEAST_IOUS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, None)
"""Each image draws one of these thresholds. None leaves the image whole."""
_TRIES, _LEAST_SIDE, _MOST_ASPECT = 40, 0.3, 2.0
_DETR_SHORT_SIDES, _DETR_CROP_SIDES = (400, 500, 600), (384, 600)


@dataclass
class ZoomOut(Transform):
    """Places the image somewhere on a larger one, which makes its objects small."""

    probability: float
    fill: Sequence[float]
    """The colour around the image, in 0..1."""
    inputs: InputSpec | None = None
    """If given, a large image first loses the detail that no crop would show the model. That bounds the memory."""

    def __call__(self, example: Example, more: Sequence[Example], rng: np.random.Generator, step: int) -> Example:
        if rng.random() >= self.probability:
            return example
        zoom = rng.uniform(1, _MOST_ZOOM)
        if self.inputs:
            size = objects.size_of(example)
            factor = np.divide(self.inputs.resized(size), size).max() / _LEAST_SIDE / zoom
            example = shrunk(example, factor, self.inputs) if factor < 1 else example
        height, width = objects.size_of(example)
        size = int(height * zoom), int(width * zoom)
        top, left = int(rng.integers(size[0] - height + 1)), int(rng.integers(size[1] - width + 1))
        return objects.framed(example, top, left, objects.background(self.fill, size))


@dataclass
class IouCrop(Transform):
    """Cuts out a part that overlaps some object enough, and keeps the objects whose centres lie in it."""

    probability: float = 1

    def __call__(self, example: Example, more: Sequence[Example], rng: np.random.Generator, step: int) -> Example:
        if self.probability < 1 and rng.random() >= self.probability:
            return example
        extent = np.array([example.image.shape[2], example.image.shape[1]])
        centres = (example.boxes[:, :2] + example.boxes[:, 2:]) / 2
        while len(centres) and (least := _LEAST_IOUS[rng.integers(len(_LEAST_IOUS))]) is not None:
            sizes = np.maximum(extent * rng.uniform(_LEAST_SIDE, 1, (_TRIES, 2)), 1).astype(int)
            corners = rng.integers(extent - sizes + 1)
            crops = torch.from_numpy(np.hstack([corners, corners + sizes]))
            inside = ((centres > crops[:, None, :2]) & (centres < crops[:, None, 2:])).all(2)  # [tries, objects]
            suits = ((box_iou(crops.float(), example.boxes) >= least) & inside).any(1).numpy()
            for index in np.flatnonzero(suits & (sizes.max(1) <= _MOST_ASPECT * sizes.min(1)))[:1]:
                left, top, right, bottom = crops[index].tolist()
                kept = objects.selected(example, inside[index])
                return objects.cropped(kept, top, left, (bottom - top, right - left), keep_slivers=True)
        return example


@dataclass
class RandomCrop(Transform):
    """Cuts out 384 to 600 pixels each way, as measured on the image at a short side of 400, 500 or 600."""

    probability: float

    def __call__(self, example: Example, more: Sequence[Example], rng: np.random.Generator, step: int) -> Example:
        if rng.random() >= self.probability:
            return example
        whole = np.array(objects.size_of(example))
        least, most = np.multiply(_DETR_CROP_SIDES, whole.min() / rng.choice(_DETR_SHORT_SIDES))
        size = np.ceil(rng.uniform(least, np.minimum(most, whole))).astype(int)
        top, left = rng.integers(whole - size + 1).tolist()
        return objects.cropped(example, top, left, tuple(size.tolist()))
