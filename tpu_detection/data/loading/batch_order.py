"""Which images each step trains on. That depends only on the seed and the step's number."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpu_detection.core.canvas import Size

_ORDER_STREAM = 0


class Batch(NamedTuple):
    canvas: Size
    indices: tuple[int, ...]


class BatchOrder:
    """Shuffles each epoch into batches whose images share a canvas. `canvases` has one entry for each image.

    Every image is in every epoch. A canvas's last batch is filled with images from its first.
    """

    def __init__(self, canvases: Sequence[Size], batch_size: int, seed: int) -> None:
        self.batch_size, self.seed = batch_size, seed
        self.groups: dict[Size, list[int]] = {}
        for index, canvas in enumerate(canvases):
            self.groups.setdefault(canvas, []).append(index)
        self.steps_per_epoch = sum(math.ceil(len(group) / batch_size) for group in self.groups.values())
        self._epochs: dict[int, list[Batch]] = {}

    def batch(self, step: int) -> Batch:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch not in self._epochs:
            self._epochs = {epoch: self._shuffle(epoch)}
        return self._epochs[epoch][position]

    def _shuffle(self, epoch: int) -> list[Batch]:
        rng = np.random.default_rng([self.seed, _ORDER_STREAM, epoch])
        batches = []
        for canvas, group in self.groups.items():
            rows = np.resize(rng.permutation(group), (math.ceil(len(group) / self.batch_size), self.batch_size))
            batches += [Batch(canvas, tuple(row)) for row in rows.tolist()]
        return [batches[index] for index in rng.permutation(len(batches))]
