"""The images that a run trains on and is scored on, and how a rerun tells that they are the same."""

import hashlib
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from tpu_detection.config import Config, Task
from tpu_detection.core.canvas import round_up
from tpu_detection.core.records import Box, KeypointSchema, Record, Split
from tpu_detection.data.augmentation.augmenter import Augmenter
from tpu_detection.data.augmentation.step_sizes import step_canvases
from tpu_detection.data.augmentation.transform import Transform
from tpu_detection.data.augmentation.user_transforms import UserTransform
from tpu_detection.data.formats.voc import from_pixel_numbers
from tpu_detection.data.identity.history import History
from tpu_detection.data.identity.label_digests import digest_of_labels, fingerprint
from tpu_detection.data.loading.examples import Example, training_objects
from tpu_detection.data.loading.tiles import tiles_of
from tpu_detection.data.loading.torch_dataset import TorchDataset
from tpu_detection.data.object_sizes import ObjectSizes
from tpu_detection.data.pixels.images import ImageReader
from tpu_detection.data.splitting.saved_split import SavedSplit

logger = logging.getLogger(__name__)

_CROWDED, _CROWDING_GAP, _MOST_SLOT_COUNTS = 64, 1.5, 3
_MIXED_IMAGES = 3
"""A mixed image has room for the objects of this many average ones."""


@dataclass(frozen=True)
class TrainingData:
    task: Task
    train: Split
    val: Split
    read: Callable[[Record], Example]
    """Reads one of the training records. It is sent to the loader's workers."""
    datasets: Sequence[TorchDataset] = ()
    """The torch Datasets that the data came from, if any. Their transforms may change sizes and boxes at every read."""
    images: ImageReader = field(default_factory=ImageReader)
    tile: int | None = None
    names: SavedSplit | None = None
    """The images' names in split.json. If None, they are derived from the paths."""
    original_digests: tuple[str, str] | None = None
    """Set when resuming with missing images: the original run's digests."""
    history: History = field(default_factory=History)
    """The history of the initial weights, plus the data's images that are in neither `train` nor `val`."""
    transforms: Sequence[Transform] = ()

    @property
    def keypoints(self) -> KeypointSchema | None:
        return self.train.keypoints if self.task == "keypoint" else None

    @cached_property
    def saved_split(self) -> SavedSplit:
        names = self.names or SavedSplit.of(self.train, self.val)
        names = replace(names, digests=self.history.extended(self.train.records, self.val.records))
        if self.datasets or names.labels:
            return names
        labels = (fingerprint(record, self.train, self.task) for record in self.train.records + self.val.records)
        return replace(names, labels=dict(zip([*names.train, *names.val], labels, strict=True)))

    @cached_property
    def examples(self) -> Sequence[Record]:
        """Return what the batches are made of: the training images, or their tiles."""
        records, side = self.train.records, self.tile
        return records if side is None else [tile for record in records for tile in tiles_of(record, side)]

    @property
    def blank(self) -> Example:
        """Return a black image without objects."""
        image = torch.zeros(self.images.channels, 32, 32, dtype=torch.uint8)
        keypoints = torch.zeros(0, len(self.keypoints.names), 3) if self.keypoints else None
        return Example(image, torch.zeros(0, 4), torch.zeros(0).long(), () if self.task == "mask" else None, keypoints)

    @cached_property
    def digest(self) -> str:
        """Return a digest of the image names, classes, sizes and boxes. Moving the data set does not change it."""
        return self.original_digests[0] if self.original_digests else self._digest(lambda box: box)

    def _digest(self, read_box: Callable[[Box], Box]) -> str:
        # Runs store the digest of exactly this text, whatever the classes here are called later.
        text = f"(SavedSplit(train={self.saved_split.train!a}, val={self.saved_split.val!a}), {self.train.classes!a})"
        digest = hashlib.sha256(text.encode())
        for record in () if self.datasets else self.train.records + self.val.records:
            rows = [(each.label, *read_box(each.box)) for each in record.annotations]
            digest.update(np.array([(record.height, record.width, 0, 0, 0), *rows], np.float32).tobytes())
        return digest.hexdigest()

    @cached_property
    def content_digest(self) -> str:
        """Return a digest of what `digest` leaves out: masks, keypoints, crowds, and all that a Dataset holds."""
        if self.original_digests:
            return self.original_digests[1]
        heads = {"masks": self.task == "mask", "keypoints": self.task == "keypoint"}
        parts = [digest for dataset in self.datasets for digest in dataset.digests.values()]
        parts = parts or [digest_of_labels(split, **heads) for split in (self.train, self.val)]
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def matches(self, digest: str, content_digest: str) -> bool:
        """True if a run with those digests had this data. The first release stored no `content_digest`."""
        if not content_digest:  # It also read CVAT's VOC boxes a pixel too large.
            return digest in (self.digest, self._digest(from_pixel_numbers))
        if digest != self.digest or content_digest == self.content_digest:
            return digest == self.digest
        if all(dataset.repeats() for dataset in self.datasets):
            return False
        logger.warning(
            "The Dataset gives other items at each read, so a change to it since the last run goes unnoticed."
        )
        return True

    @cached_property
    def object_counts(self) -> list[int]:
        """Return the most objects in an ordinary example, then in each group of far more crowded ones.

        Each gets its own number of slots, and so its own program. One crowded image then slows only its own step.
        """
        counts = sorted({len(training_objects(record)) for record in self.examples} - {0}) or [1]
        gaps = [
            (high / low, low) for low, high in itertools.pairwise(counts) if high > max(_CROWDED, _CROWDING_GAP * low)
        ]
        return [*sorted(low for _, low in sorted(gaps, reverse=True)[: _MOST_SLOT_COUNTS - 1]), counts[-1]]

    @cached_property
    def object_sizes(self) -> ObjectSizes:
        return ObjectSizes(self.examples)

    @cached_property
    def mixing_room(self) -> int:
        """Return the most objects that mosaic and copy-paste may put in an image.

        A mosaic shows about one image's area, so the slots of the fullest ordinary image mostly do. They grow only
        where most images are nearly that full.
        """
        ordinary = self.object_counts[0]
        mean = np.mean([min(len(training_objects(record)), ordinary) for record in self.examples])
        return round_up(max(ordinary, math.ceil(_MIXED_IMAGES * mean)), 8)

    def augmenter(self, config: Config, epoch_steps: int = 0, steps: int = 0, most: int | None = None) -> Augmenter:
        """Return the augmentation of a run of `steps` steps, for a model that can learn `most` objects in an image."""
        own = [UserTransform(each, len(self.train.classes)) for each in self.transforms]
        flip_order = self.keypoints.flip_order if self.keypoints else None
        room = min(self.mixing_room, most or self.mixing_room) if config.augment.mixes else 0
        plain_steps = min(config.augment.plain_epochs * epoch_steps, steps // 2)
        plain_from = steps - plain_steps if plain_steps else math.inf
        return Augmenter(config.augment, config.model.inputs, flip_order, own, room, plain_from, step_canvases(config))

    def slot_counts(self, config: Config) -> list[int]:
        """Return the numbers of object slots that a batch may have, with room for what augmentation adds."""
        counts = [*(round_up(count, 8) for count in self.object_counts[:-1]), config.data.object_slots or 1]
        if config.augment.mixes:
            counts = sorted({max(count, self.mixing_room) for count in counts})
        return [count * (1 + sum(each.extra_examples for each in self.transforms)) for count in counts]
