"""The interface of one step of augmentation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tpu_detection.data.loading.examples import Example


class Transform(ABC):
    """One step of augmentation. Subclass it, and pass instances to `train` as `transforms`."""

    extra_examples: int = 0
    """How many other training examples each call gets. Each of them adds an image's worth of object slots."""

    @abstractmethod
    def __call__(self, example: Example, more: Sequence[Example], rng: np.random.Generator, step: int) -> Example:
        """Return the changed example, which may have another size and other objects.

        more: `extra_examples` examples, drawn at random from the training set and not augmented.
        rng: the generator to draw from, so that a run repeats and resumes exactly.
        step: the number of training steps before the one that this example is for.
        """
