"""A run's augmentation.

The built-in transforms use torchvision's v2 kernels, with parameters drawn from a generator that is passed in. The v2
classes draw from torch's global generator, which threads cannot share reproducibly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from tpu_detection.config import AugmentConfig
from tpu_detection.core.canvas import Size
from tpu_detection.core.specs import InputSpec
from tpu_detection.data.augmentation import objects
from tpu_detection.data.augmentation.color_jitter import ColorJitter
from tpu_detection.data.augmentation.crops import IouCrop, RandomCrop, ZoomOut
from tpu_detection.data.augmentation.fit_canvas import FitCanvas, rasterised
from tpu_detection.data.augmentation.mixing import MOSAIC_IMAGES, copy_paste, mosaic
from tpu_detection.data.augmentation.rotation import rotated, shifted
from tpu_detection.data.augmentation.transform import Transform
from tpu_detection.data.loading.examples import Example


@dataclass(frozen=True)
class Augmenter:
    settings: AugmentConfig
    inputs: InputSpec
    flip_order: tuple[int, ...] | None = None
    """Which keypoint each one becomes in a mirror. If it is unknown, an example with keypoints is never flipped."""
    user_transforms: Sequence[Transform] = ()
    room: int = 0
    """The most objects that mosaic and copy-paste may leave in an image, unless it had more to begin with."""
    plain_from: float = math.inf
    """The first step that gets only the user's transforms, the flips and the plain resize."""
    step_canvases: Sequence[Size] = ()
    """Each step before the plain ones draws one of these, if there are any, in place of the model's one size."""

    @property
    def extra_examples(self) -> int:
        """How many other examples one image may need. Only those that it uses are read."""
        images = (MOSAIC_IMAGES if self.settings.mosaic else 1) + bool(self.settings.copy_paste)
        return images * (1 + sum(each.extra_examples for each in self.user_transforms)) - 1

    def __call__(
        self, examples: Iterator[Example], canvas: Size, rng: np.random.Generator, step: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Augment the first of `examples` with the others. Return its image, and its target for `pad_targets`.

        All steps share `rng`. Stored runs depend on their order, and on a step that is off drawing nothing.
        """
        settings = self.settings.plain() if step >= self.plain_from else self.settings
        inputs = self.inputs
        if settings.size_factors:
            inputs = replace(inputs, min_size=canvas[0], max_size=canvas[1], fixed_size=inputs.fixed_size and canvas)
        sources = self._prepared(examples, settings, rng, step)
        example, fit = next(sources), FitCanvas(settings, inputs, self.flip_order, canvas)
        room = max(self.room, len(example.boxes))
        if settings.mosaic and rng.random() < settings.mosaic:
            example = mosaic(example, sources, fit, room, rng)
        elif settings.follows_torchvision:
            example = fit(example, rng)
        else:
            example = fit.piece(example, canvas, rng, is_whole=True)
        if settings.copy_paste and example.masks is not None and rng.random() < settings.copy_paste:
            example = copy_paste(example, next(sources), fit, room, rng)
        if settings.rotation or settings.shift:
            down, right = (int(side * settings.shift * rng.uniform(-1, 1)) for side in objects.size_of(example))
            degrees, fill = settings.rotation * rng.uniform(-1, 1), self.inputs.mean
            example = rotated(example, degrees, down, right, fill) if degrees else shifted(example, down, right, fill)
        if settings.color_jitter:
            example = ColorJitter(settings.color_jitter)(example, (), rng, step)
        fields = {key: value for key, value in vars(rasterised(example)).items() if value is not None}
        return fields.pop("image"), fields

    def _prepared(
        self, examples: Iterator[Example], settings: AugmentConfig, rng: np.random.Generator, step: int
    ) -> Iterator[Example]:
        """Read examples as they are asked for, and apply the transforms that come before the resize."""
        zoom_out = ZoomOut(settings.zoom_out, self.inputs.mean, None if settings.follows_torchvision else self.inputs)
        crops: list[Any] = [zoom_out, IouCrop(settings.iou_crop), RandomCrop(settings.random_crop)]
        transforms = [*self.user_transforms, *(each for each in crops if each.probability)]
        for example in examples:
            for transform in transforms:
                example = transform(example, list(islice(examples, transform.extra_examples)), rng, step)
            yield example
