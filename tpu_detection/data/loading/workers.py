"""Run a `BatchMaker` in the worker processes of a torch DataLoader.

They are started through loky. A forked process would inherit the TPU runtime, and one of multiprocessing's spawned
ones would run the user's script again.
"""

import itertools
import math
import os
import pickle
import signal
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from loky.backend.context import LokyContext
from loky.backend.process import LokyProcess
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Dataset

from tpu_detection.core.orphans import end_with
from tpu_detection.data.loading.batch_maker import BatchMaker, Job, Made
from tpu_detection.errors import InputError

_ENVIRONMENT = {
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_AHEAD = 2
"""The batches that a worker has been given at any time."""


class _Context(LokyContext):
    Process = partial(LokyProcess, env=_ENVIRONMENT)


class _Batches(Dataset):
    """Fills a few pieces of shared memory in turn. Mapping and freeing new ones would cost the trainer far more."""

    def __init__(self, make: BatchMaker) -> None:
        self._make = make
        self._memory: dict[tuple[int, str], Tensor] = {}

    def __getitem__(self, task: tuple[int, Job]) -> bytes:
        turn, job = task
        result: Made | InputError
        try:
            result = self._make(job, in_worker=True, empty=partial(self._shared, (turn, "pixels")))
        except InputError as error:  # The DataLoader would put a traceback in its message.
            result = error
        else:
            images, targets = result.batch
            if (masks := targets.masks) is not None:
                targets = targets._replace(masks=self._shared((turn, "masks"), masks.shape, masks.dtype).copy_(masks))
            result = pytree.tree_map_only(Tensor, _unshared_as_array, result._replace(batch=(images, targets)))
        # loky's own pickler would copy the tensors through a pipe.
        return bytes(ForkingPickler.dumps(result))

    def _shared(self, key: tuple[int, str], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape)
        if key not in self._memory or len(self._memory[key]) < size:
            self._memory[key] = torch.empty(size, dtype=dtype).share_memory_()
        return self._memory[key][:size].view(*shape)


def batches_in_memory(workers: int, lasting: int) -> int:
    """Of all workers together, so that none is overwritten before `lasting` later ones have been asked for."""
    return workers * (_AHEAD + math.ceil(lasting / workers))


def in_workers(make: BatchMaker, jobs: Iterable[Job], count: int, lasting: int) -> Generator[Made, None, None]:
    """`map(make, jobs)`, but a result is overwritten once `lasting` later ones have been asked for.

    A worker ends within seconds of its parent, even if that is killed.
    """
    turns = batches_in_memory(count, lasting)
    loader = DataLoader(
        _Batches(make),
        batch_size=None,
        sampler=zip(itertools.cycle(range(turns)), jobs),
        num_workers=count,
        prefetch_factor=_AHEAD,
        collate_fn=bytes,
        worker_init_fn=partial(_start_worker, os.getpid()),
        multiprocessing_context=_Context(),
        generator=torch.Generator(),  # Or it would draw from the global one.
    )
    messages: Any = iter(loader)
    mapped: deque[Made] = deque(maxlen=turns)  # torch maps shared memory again only once all its tensors are gone.
    try:
        for message in messages:
            if isinstance(result := pickle.loads(message), InputError):
                raise result
            mapped.append(result)
            yield pytree.tree_map_only(np.ndarray, torch.from_numpy, result)
    finally:
        messages._shutdown_workers()


def _unshared_as_array(tensor: Tensor) -> Tensor | np.ndarray:
    """Handing over shared memory takes a connection, which costs more than copying a small tensor."""
    return tensor if tensor.is_shared() else tensor.numpy()


def _start_worker(parent: int, _: int) -> None:
    # Ctrl-C and a shutdown reach every process. A worker's death would interrupt the trainer as it saves.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    end_with(parent)  # The DataLoader's own watch is not enough: its worker then waits for ever to flush its queue.
