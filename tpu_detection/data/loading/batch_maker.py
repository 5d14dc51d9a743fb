"""Read, augment and pad the images of one batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tpu_detection.core.canvas import Size
from tpu_detection.core.padding import pad_targets
from tpu_detection.core.records import LostImage, Record
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.data.augmentation.augmenter import Augmenter
from tpu_detection.data.loading.examples import Example
from tpu_detection.data.loading.mask_rasters import RASTER
from tpu_detection.data.loading.torch_dataset import seeded
from tpu_detection.errors import InputError

_AUGMENT_STREAM, _DATASET_STREAM, _EXTRA_STREAM, _SIZE_STREAM = 1, 2, 3, 4

Padded = tuple[ImageBatch, Instances]


class Job(NamedTuple):
    """A part of one step's batch. It carries its records, so a worker need not hold the data set."""

    step: int
    positions: range
    canvas: Size
    records: Sequence[Sequence[Record]]
    """Each position has its own record, followed by those of its extra examples."""

    @property
    def title(self) -> str:
        names = dict.fromkeys(str(each.path) for own in self.records for each in own)
        return f"the batch of step {self.step + 1} ({', '.join(names)})"


class Made(NamedTuple):
    batch: Padded
    faults: list[str]
    """What was wrong with each image that was skipped."""


@dataclass(frozen=True)
class BatchMaker:
    """Turns a job into a padded batch.

    slots: the choices for the number of object slots, fewest first.
    blank: an example without objects. It replaces an image that is lost, and with `skip_bad` one that is unreadable.
    """

    read: Callable[[Record], Example]
    augment: Augmenter
    seed: int
    slots: Sequence[int]
    blank: Example | None = None
    skip_bad: bool = False

    def canvas_at(self, step: int, own: Size) -> Size:
        """Return the canvas of a step whose images have the canvas `own`. It is the same on every host."""
        if not (choices := self.augment.step_canvases) or step >= self.augment.plain_from:
            return own
        return choices[int(np.random.default_rng([self.seed, _SIZE_STREAM, step]).integers(len(choices)))]

    def with_extras(self, records: Sequence[Record], index: int, step: int, position: int) -> list[Record]:
        """Return the record at `index`, followed by the random ones that the transforms need with it."""
        rng = np.random.default_rng([self.seed, _EXTRA_STREAM, step, position])
        return [records[each] for each in (index, *rng.integers(len(records), size=self.augment.extra_examples))]

    def __call__(self, job: Job, in_worker: bool = False, empty: Callable[..., torch.Tensor] = torch.empty) -> Made:
        """Make the batch.

        in_worker: whether this process does nothing else, so that its global generators may be seeded.
        empty: allocates the memory for the pixels.
        """
        pixels = empty((len(job.records), self.augment.inputs.channels, *job.canvas), dtype=torch.uint8).zero_()
        sizes, targets = [], []
        faults: list[str] = []
        for row, position, records in zip(pixels, job.positions, job.records, strict=True):
            own_seed = np.random.SeedSequence([self.seed, _DATASET_STREAM, job.step, position]).generate_state(1)[0]
            rng = np.random.default_rng([self.seed, _AUGMENT_STREAM, job.step, position])
            with seeded(int(own_seed)) if in_worker else nullcontext():
                examples = (self._example(record, faults) for record in records)
                image, target = self.augment(examples, job.canvas, rng, job.step)
            row[:, : image.shape[1], : image.shape[2]] = image
            sizes.append(image.shape[1:])
            targets.append(target)
        slots = self._slots_for(max(len(target["boxes"]) for target in targets))
        images = ImageBatch(pixels, torch.tensor(sizes, dtype=torch.int32))
        return Made((images, pad_targets(targets, slots, (RASTER, RASTER))), faults)

    def _example(self, record: Record, faults: list[str]) -> Example:
        try:
            if not isinstance(record, LostImage):
                return self.read(record)
        except (InputError, OSError) as error:
            if not self.skip_bad:
                raise InputError(f"{error} Or go on without such images, with --skip-bad-images.") from error
            faults.append(str(error))
        assert self.blank is not None
        return self.blank

    def _slots_for(self, objects: int) -> int:
        slots = next((each for each in self.slots if each >= objects), self.slots[-1])
        while slots < objects:  # A transform added objects.
            slots *= 2
        return slots
