"""Read, augment and pad the images of one batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tpu_detection.core.canvas import Size
from tpu_detection.core.padding import pad_targets
from tpu_detection.core.records import Record
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.data.loading.augment import Augmenter
from tpu_detection.data.loading.examples import Example
from tpu_detection.data.loading.mask_rasters import RASTER
from tpu_detection.data.loading.torch_dataset import seeded

_AUGMENT_STREAM, _DATASET_STREAM = 1, 2

Padded = tuple[ImageBatch, Instances]


class Job(NamedTuple):
    """A step's images at some places of its batch. It carries their records, so a worker need not hold the data set."""

    step: int
    positions: range
    canvas: Size
    records: Sequence[Record]


@dataclass(frozen=True)
class BatchMaker:
    """slots: the choices for the number of object slots, fewest first."""

    read: Callable[[Record], Example]
    augment: Augmenter
    seed: int
    slots: Sequence[int]

    def __call__(self, job: Job, in_worker: bool = False) -> Padded:
        """in_worker: whether the process does nothing else, so that its global generators are ours to seed."""
        pixels = torch.empty(len(job.records), self.augment.inputs.channels, *job.canvas, dtype=torch.uint8)
        (pixels.share_memory_() if in_worker else pixels).zero_()
        sizes, targets = [], []
        for row, position, record in zip(pixels, job.positions, job.records, strict=True):
            own_seed = np.random.SeedSequence([self.seed, _DATASET_STREAM, job.step, position]).generate_state(1)[0]
            with seeded(int(own_seed)) if in_worker else nullcontext():
                example = self.read(record)
            rng = np.random.default_rng([self.seed, _AUGMENT_STREAM, job.step, position])
            image, target = self.augment(example, job.canvas, rng)
            row[:, : image.shape[1], : image.shape[2]] = image
            sizes.append(image.shape[1:])
            targets.append(target)
        slots = self._slots_for(max(len(target["boxes"]) for target in targets))
        return ImageBatch(pixels, torch.tensor(sizes, dtype=torch.int32)), pad_targets(targets, slots, (RASTER, RASTER))

    def _slots_for(self, objects: int) -> int:
        slots = next((each for each in self.slots if each >= objects), self.slots[-1])
        while slots < objects:  # A Dataset's transforms added some.
            slots *= 2
        return slots
