"""A run's batches, made ahead of the steps. Each depends only on the seed and its step's number."""

import itertools
import logging
import math
import os
import shutil
from collections.abc import Generator, Sequence
from contextlib import closing

import cloudpickle
import loky

from tpu_detection.core.prefetch import THREADS, prefetch
from tpu_detection.core.records import Record
from tpu_detection.data.loading.batch_maker import BatchMaker, Job, Padded
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.mask_rasters import RASTER
from tpu_detection.data.loading.workers import batches_in_memory, in_workers

logger = logging.getLogger(__name__)

_SHARED_MEMORY = "/dev/shm"
_WORKERS_A_CHIP, _MOST_THREADS = 4, 4
_STEPS_IN_USE = 2
"""The device may still be running one step when the trainer asks for the next."""


def load_batches(
    make: BatchMaker,
    records: Sequence[Record],
    order: BatchOrder,
    steps: range,
    parts: Sequence[range],
    workers: int = 0,
) -> Generator[list[Padded], None, None]:
    """For each of `steps`, the padded `parts` of its batch. Asking for the step after the next may overwrite them.

    parts: places in the batch, of equal lengths.
    workers: the number of processes. With 0, threads do the work.
    """
    jobs = (
        Job(step, part, batch.canvas, [records[batch.indices[position]] for position in part])
        for step, batch in zip(steps, map(order.batch, steps), strict=True)
        for part in parts
    )
    pixels = make.augment.inputs.channels * max(map(math.prod, order.groups))
    lasting, batch_bytes = _STEPS_IN_USE * len(parts), len(parts[0]) * (pixels + make.slots[0] * RASTER**2)
    workers = workers and _usable_workers(workers, make, lasting, batch_bytes)
    made = in_workers(make, jobs, workers, lasting) if workers else prefetch(make, jobs, min(THREADS, _MOST_THREADS))
    reported = set()
    with closing(made):
        for _ in steps:
            own = list(itertools.islice(made, len(parts)))
            for fault in (fault for each in own for fault in each.faults):
                if fault not in reported:
                    reported.add(fault)
                    logger.warning("Skipping a bad image. %s", fault)
            yield [each.batch for each in own]


def default_workers(local_chips: int) -> int:
    """For a TPU or a GPU. The machine's training processes share its cores, and each keeps one for itself."""
    cores = loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(_WORKERS_A_CHIP * local_chips, max(cores - 1, 0))


def _usable_workers(wanted: int, make: BatchMaker, lasting: int, batch_bytes: int) -> int:
    try:
        cloudpickle.dumps(make)
    except Exception as error:  # A Dataset may hold anything.
        logger.warning(
            "The Dataset cannot be sent to worker processes (%s), so threads read it, which is slower. Open its "
            "files in __getitem__, or set data.workers to 0.",
            error,
        )
        return 0
    if not os.path.isdir(_SHARED_MEMORY):
        return wanted
    room = shutil.disk_usage(_SHARED_MEMORY).free // batch_bytes
    fitting = max((count for count in range(1, wanted + 1) if batches_in_memory(count, lasting) <= room), default=0)
    if fitting < wanted:
        logger.warning(
            "%s has room for the batches of %d of the %d loader workers. Enlarge it (Docker: --shm-size), or set "
            "data.workers.",
            *(_SHARED_MEMORY, fitting, wanted),
        )
    return fitting
