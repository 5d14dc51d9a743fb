"""Which images each step trains on, and the threads that prepare them.

A step's batch, augmentation included, depends only on the seed and the step's number.
"""

import itertools
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from tpu_detection.core.canvas import Size
from tpu_detection.core.padding import pad_images, pad_targets
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.data.loading.augment import Augmenter
from tpu_detection.data.loading.examples import Example
from tpu_detection.data.loading.mask_rasters import RASTER

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
Padded = tuple[ImageBatch, Instances]

THREADS = min(max((os.cpu_count() or 1) - 1, 1), 16)
_ORDER_STREAM, _AUGMENT_STREAM = 0, 1


class Batch(NamedTuple):
    canvas: Size
    indices: tuple[int, ...]


class BatchOrder:
    """Shuffles each epoch into batches whose images share a canvas.

    Every image is in every epoch. A canvas's last batch is filled with images from its first.
    """

    def __init__(self, canvases: Sequence[Size], batch_size: int, seed: int) -> None:
        """canvases: each image's own."""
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


def load_batches(
    load: Callable[[int], Example],
    augment: Augmenter,
    order: BatchOrder,
    steps: range,
    slots: int,
    parts: Sequence[range],
) -> Generator[list[Padded], None, None]:
    """For each of `steps`, the padded `parts` of its batch. parts: places in the batch, of equal lengths."""

    def prepare(job: tuple[int, int, Batch]) -> tuple[Tensor, dict[str, Tensor], Size]:
        step, position, batch = job
        rng = np.random.default_rng([order.seed, _AUGMENT_STREAM, step, position])
        return *augment(load(batch.indices[position]), batch.canvas, rng), batch.canvas

    def pad(examples: Iterable[tuple[Tensor, dict[str, Tensor], Size]]) -> Padded:
        nonlocal slots
        images, targets, canvases = zip(*examples, strict=True)
        if (most := max(len(target["boxes"]) for target in targets)) > slots:
            slots = max(2 * slots, most)
            logger.warning(
                f"An image came with {most} objects, more than any had when they were counted. There are "
                f"now {slots} slots, which compiles again. Set data.object_slots to avoid that."
            )
        return pad_images(images, canvases[0]), pad_targets(targets, slots, (RASTER, RASTER))

    jobs = ((step, position, order.batch(step)) for step in steps for part in parts for position in part)
    with closing(prefetch(prepare, jobs, ahead=max(sum(map(len, parts)), 2 * THREADS))) as prepared:
        # A large batch takes long to copy together, so that has a thread of its own.
        yield from prefetch(
            lambda _: [pad(itertools.islice(prepared, len(part))) for part in parts], steps, ahead=1, threads=1
        )


def prefetch(
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = THREADS + 1, threads: int = THREADS
) -> Generator[Result, None, None]:
    """`map`, working ahead in threads.

    A forked process would inherit the TPU runtime, and a spawned one would run the user's script again.
    Decoding and resizing release the GIL.
    """
    pool = ThreadPoolExecutor(threads, thread_name_prefix="tpu-detection-loader")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
