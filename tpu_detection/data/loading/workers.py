"""Run a `BatchMaker` in worker processes, and replace any that dies or hangs.

Each is a new interpreter. A forked process would inherit the TPU runtime, and one that multiprocessing spawns would run
the user's script again. A torch DataLoader cannot replace a worker, and raises at its death in the middle of a step.
"""

import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from typing import Any

from tpu_detection.data.loading.batch_maker import Job, Made
from tpu_detection.data.loading.shared_batches import SharedBatches, nameless_file
from tpu_detection.errors import InputError
from tpu_detection.process.prefetch import prefetch

logger = logging.getLogger(__name__)

_ENVIRONMENT = {
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# Ctrl-C and a shutdown reach every process, and the trainer still needs the batch of its last step.
_PROGRAM = """
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
sys.path[:] = {path!r}
from tpu_detection.data.loading.worker_process import serve
serve{arguments!r}
"""
_AHEAD, _ATTEMPTS, _ENDING_SECONDS = 2, 3, 1
_LEAST_PATIENCE, _TIMES_THE_SLOWEST, _STARTING_SECONDS = 60.0, 10, 120


def in_workers(
    maker: bytes, jobs: Iterable[Job], count: int, lasting: int, batch_bytes: int
) -> Generator[Made, None, None]:
    """Run a pickled `BatchMaker` on each job. A result is overwritten once `lasting` later ones were asked for.

    A worker ends within seconds of its parent, even if that is killed.
    """
    ahead = _AHEAD * count
    with nameless_file((ahead + lasting) * batch_bytes) as memory:
        pool = _Pool(maker, memory.fileno(), batch_bytes)
        tasks = zip(itertools.cycle(range(ahead + lasting)), jobs)
        with closing(prefetch(pool.make, tasks, count, ahead=ahead)) as made, closing(pool):
            # Not `yield from`, which would wait for the threads before their workers are ended.
            for each in made:  # noqa: UP028
                yield each


class _Lost(Exception):
    """A worker has died or hung. The message says how."""


class _Worker:
    def __init__(self, maker: bytes, memory: int, batch_bytes: int) -> None:
        self._unsent: bytes | None = maker
        self._connection, theirs = socket.socketpair()
        with theirs:
            arguments = (theirs.fileno(), memory, batch_bytes, os.getpid())
            program = _PROGRAM.format(path=[os.path.abspath(each) for each in sys.path], arguments=arguments)
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                pass_fds=arguments[:2],
            )

    @property
    def is_new(self) -> bool:
        return self._unsent is not None

    def ask(self, task: tuple[int, Job], patience: float) -> Any:
        patience += _STARTING_SECONDS if self.is_new else 0
        try:
            self._connection.settimeout(patience)
            if self.is_new:
                self._connection.sendall(pickle.dumps(self._unsent))
                self._unsent = None
            self._connection.sendall(pickle.dumps(task))
            with self._connection.makefile("rb") as answers:
                return pickle.load(answers)
        except TimeoutError:
            raise _Lost(f"gave no batch for {patience:.0f} s, as happens when a disk or a Dataset hangs") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            raise _Lost(self._fate()) from None

    def kill(self) -> None:
        self._process.kill()
        with suppress(OSError):  # This wakes a thread in `ask`, even if a dead disk keeps the process from ending.
            self._connection.shutdown(socket.SHUT_RDWR)

    def release(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._connection.close()

    def _fate(self) -> str:
        self.release(_ENDING_SECONDS)
        if (status := self._process.returncode) is None:
            return "closed its connection"
        if status >= 0:
            return f"exited with status {status}"
        is_memory = -status in (signal.SIGKILL, signal.SIGBUS)
        cause = ", as happens when the host runs out of memory" if is_memory else ""
        return f"was ended by signal {-status} ({signal.strsignal(-status)}){cause}"


class _Pool:
    """Each thread that calls `make` has a worker of its own."""

    def __init__(self, maker: bytes, memory: int, batch_bytes: int) -> None:
        self._arguments, self._shared = (maker, memory, batch_bytes), SharedBatches(memory, batch_bytes)
        self._workers: dict[int, _Worker] = {}
        self._lock, self._is_closed, self._patience = threading.Lock(), False, _LEAST_PATIENCE

    def make(self, task: tuple[int, Job]) -> Made:
        """Make a batch, with a new worker if one is lost. It depends only on its job, so it comes out the same."""
        for attempt in itertools.count(1):
            worker = self._own_worker()
            is_new, started = worker.is_new, time.monotonic()
            try:
                answer = worker.ask(task, self._patience)
                break
            except _Lost as lost:
                worker.kill()
                worker.release(_ENDING_SECONDS)
                with self._lock:
                    del self._workers[threading.get_ident()]
                if attempt == _ATTEMPTS or self._is_closed:
                    raise InputError(
                        f"{attempt} loader workers in a row were lost while making {task[1].title}. The last {lost}. "
                        "Check those images and their disk, or lower data.workers."
                    ) from None
                logger.warning("A loader worker %s. A new one makes its batch again.", lost)
        if isinstance(answer, BaseException):
            raise answer
        # A worker's first batch includes its start, so it says less about the next.
        self._patience = max(self._patience, (time.monotonic() - started) * (2 if is_new else _TIMES_THE_SLOWEST))
        return self._shared.unpack(answer)

    def close(self) -> None:
        with self._lock:
            self._is_closed, workers = True, list(self._workers.values())
        for worker in workers:
            worker.kill()
        deadline = time.monotonic() + _ENDING_SECONDS
        for worker in workers:
            worker.release(max(deadline - time.monotonic(), 0))

    def _own_worker(self) -> _Worker:
        with self._lock:
            if self._is_closed:
                raise InputError("The loader is closed.")
            if (thread := threading.get_ident()) not in self._workers:
                try:
                    self._workers[thread] = _Worker(*self._arguments)
                except OSError as error:
                    raise InputError(f"A loader worker cannot start: {error}. Lower data.workers.") from error
            return self._workers[thread]
