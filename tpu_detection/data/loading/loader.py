"""A run's batches, made ahead of the steps. Each depends only on the seed and its step's number."""

import itertools
import logging
import math
import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing

import cloudpickle
import loky

from tpu_detection.core.records import Record
from tpu_detection.data.loading.batch_maker import BatchMaker, Job, Made, Padded
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.mask_rasters import RASTER
from tpu_detection.data.loading.workers import in_workers
from tpu_detection.errors import InputError
from tpu_detection.process.prefetch import THREADS, Stalled, prefetch

logger = logging.getLogger(__name__)

_THREADS_PATIENCE = 300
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
    """Yield the padded `parts` of each step's batch. Asking for the step after the next may overwrite them.

    parts: ranges of positions in the batch, all of one length.
    workers: the number of processes. With 0, threads do the work.
    """
    jobs = (
        Job(
            step,
            part,
            make.canvas_at(step, batch.canvas),
            [make.with_extras(records, batch.indices[at], step, at) for at in part],
        )
        for step, batch in zip(steps, map(order.batch, steps), strict=True)
        for part in parts
    )
    pixels = make.augment.inputs.channels * max(map(math.prod, [*order.groups, *make.augment.step_canvases]))
    lasting, batch_bytes = _STEPS_IN_USE * len(parts), len(parts[0]) * (pixels + make.slots[-1] * RASTER**2)
    maker = _pickled(make) if workers and os.name == "posix" else None
    made = in_workers(maker, jobs, workers, lasting, batch_bytes) if maker else _in_threads(make, jobs)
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
    """Choose the number of workers for a TPU or GPU. Training processes share the cores, and each keeps one."""
    cores = loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(_WORKERS_A_CHIP * local_chips, max(cores - 1, 0))


def _in_threads(make: BatchMaker, jobs: Iterable[Job]) -> Generator[Made, None, None]:
    try:
        yield from prefetch(make, jobs, min(THREADS, _MOST_THREADS), patience=_THREADS_PATIENCE)
    except Stalled as stalled:
        raise InputError(
            f"Reading {stalled.args[0].title} has hung for {_THREADS_PATIENCE} s. Check those images and their disk. "
            "With data.workers above 0, a reader that hangs is replaced."
        ) from None


def _pickled(make: BatchMaker) -> bytes | None:
    try:
        return cloudpickle.dumps(make)
    except Exception as error:  # A Dataset may hold anything.
        logger.warning(
            "The Dataset or a transform cannot be sent to worker processes (%s), so threads make the batches, which is "
            "slower. Open files where they are used and not in __init__, or set data.workers to 0.",
            error,
        )
        return None
