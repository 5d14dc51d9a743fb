"""Run a `BatchMaker` in the worker processes of a torch DataLoader.

They are started through loky. A forked process would inherit the TPU runtime, and one of multiprocessing's spawned
ones would run the user's script again.
"""

import os
import pickle
import signal
import threading
import time
from collections.abc import Generator, Iterable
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

from tpu_detection.data.loading.batch_maker import BatchMaker, Job, Made
from tpu_detection.errors import InputError

_ENVIRONMENT = {
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_LEAST_SHARED_BYTES = 1 << 16
"""Handing over shared memory takes a connection, which costs more than copying a small tensor."""


class _Context(LokyContext):
    Process = partial(LokyProcess, env=_ENVIRONMENT)


class _Batches(Dataset):
    def __init__(self, make: BatchMaker) -> None:
        self._make = make

    def __getitem__(self, job: Job) -> bytes:
        try:
            result: Any = pytree.tree_map_only(Tensor, _small_as_array, self._make(job, in_worker=True))
        except InputError as error:  # The DataLoader would put a traceback in its message.
            result = error
        # loky's own pickler would copy the tensors through a pipe.
        return bytes(ForkingPickler.dumps(result))


def in_workers(make: BatchMaker, jobs: Iterable[Job], count: int) -> Generator[Made, None, None]:
    """`map(make, jobs)`. A worker ends within seconds of its parent, even if that is killed."""
    loader = DataLoader(
        _Batches(make),
        batch_size=None,
        sampler=jobs,
        num_workers=count,
        prefetch_factor=2,
        collate_fn=bytes,
        worker_init_fn=partial(_start_worker, os.getpid()),
        multiprocessing_context=_Context(),
        generator=torch.Generator(),  # Or it would draw from the global one.
    )
    messages: Any = iter(loader)
    try:
        for message in messages:
            if isinstance(result := pickle.loads(message), InputError):
                raise result
            yield pytree.tree_map_only(np.ndarray, torch.from_numpy, result)
    finally:
        messages._shutdown_workers()


def _small_as_array(tensor: Tensor) -> Tensor | np.ndarray:
    return tensor.numpy() if tensor.nbytes < _LEAST_SHARED_BYTES else tensor


def _start_worker(parent: int, _: int) -> None:
    # Ctrl-C and a shutdown reach every process. A worker's death would interrupt the trainer as it saves.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _end_with(parent: int) -> None:
    """The DataLoader's own watch is not enough: its worker then waits for ever to flush its queue."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
