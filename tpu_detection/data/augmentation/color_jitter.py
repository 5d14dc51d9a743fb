"""Random changes of brightness, contrast, saturation and hue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torchvision.transforms.v2 import functional

from tpu_detection.data.augmentation.transform import Transform
from tpu_detection.data.loading.examples import Example


@dataclass
class ColorJitter(Transform):
    strength: float

    def __call__(self, example: Example, more: Sequence[Example], rng: np.random.Generator, step: int) -> Example:
        image, strength = example.image, self.strength
        for adjust in (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation):
            image = adjust(image, rng.uniform(1 - strength, 1 + strength))
        return replace(example, image=functional.adjust_hue(image, rng.uniform(-strength, strength) / 10))
