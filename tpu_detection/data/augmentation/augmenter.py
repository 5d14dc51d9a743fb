"""A run's list of transforms.

The built-in ones use torchvision's v2 kernels, with parameters drawn from a generator that is passed in. The v2
classes draw from torch's global generator, which threads cannot share reproducibly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from torch import Tensor

from tpu_detection.config import AugmentConfig
from tpu_detection.core.canvas import Size
from tpu_detection.core.specs import InputSpec
from tpu_detection.data.augmentation.color_jitter import ColorJitter
from tpu_detection.data.augmentation.fit_canvas import FitCanvas
from tpu_detection.data.augmentation.ssd_crops import IouCrop, ZoomOut
from tpu_detection.data.augmentation.transform import Transform
from tpu_detection.data.loading.examples import Example


@dataclass(frozen=True)
class Augmenter:
    settings: AugmentConfig
    inputs: InputSpec
    flip_order: tuple[int, ...] | None = None
    """Which keypoint each one becomes in a mirror. If it is unknown, an example with keypoints is never flipped."""
    user_transforms: Sequence[Transform] = ()

    def transforms(self, canvas: Size) -> list[Transform]:
        """Return the transforms that are switched on. They share a generator, so stored runs depend on their order."""
        settings = self.settings
        listed = [
            *self.user_transforms,
            ZoomOut(settings.zoom_out, self.inputs.mean) if settings.zoom_out else None,
            IouCrop() if settings.iou_crop else None,
            FitCanvas(settings, self.inputs, self.flip_order, canvas),  # Later transforms may change only colours.
            ColorJitter(settings.color_jitter) if settings.color_jitter else None,
        ]
        return [each for each in listed if each is not None]

    @property
    def extra_examples(self) -> int:
        """How many other examples all the transforms need for one image, which is the same on any canvas."""
        return sum(each.extra_examples for each in self.transforms((1, 1)))

    def __call__(
        self, examples: Iterator[Example], canvas: Size, rng: np.random.Generator, step: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Augment the first of `examples` with the others. Return its image, and its target for `pad_targets`."""
        example = next(examples)
        for transform in self.transforms(canvas):
            example = transform(example, list(islice(examples, transform.extra_examples)), rng, step)
        fields = {key: value for key, value in vars(example).items() if value is not None}
        return fields.pop("image"), fields
