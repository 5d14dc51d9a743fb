"""Start a process for each chip, as torchrun would, and call functions in all of them.

The caller claims no chip, so a notebook survives their failure and can start them again.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle
import loky

from tpu_detection.backend.job import RENDEZVOUS
from tpu_detection.backend.peers import PeerLost
from tpu_detection.errors import InputError
from tpu_detection.process.hurry import allowing_hurry, hurry
from tpu_detection.process.signals import handling_signals
from tpu_detection.runtime.device import PROCESSES

_GRACE_SECONDS = 10
"""How long the other processes get to report their errors after one fails. They may be stuck in an all-reduce."""
_open: weakref.WeakValueDictionary[tuple[str, int], "Processes"] = weakref.WeakValueDictionary()


class Processes:
    """The chips' processes. They end when this object is collected, when a call fails, or when the caller exits."""

    @staticmethod
    def shared(device: str, count: int) -> "Processes":
        """Return the device's running processes, or start them. They are shared, as only one can hold a chip."""
        found = _open.get((device, count))
        if found is None or not found.are_alive:
            found = _open[device, count] = Processes(count)
        return found

    def __init__(self, count: int) -> None:
        scratch = tempfile.TemporaryDirectory(prefix="tpu-detection-")
        self._children: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self.close = weakref.finalize(self, _end, self._children, self._pipes, scratch)
        self._lock = threading.Lock()
        threads = {"OMP_NUM_THREADS": str(max(loky.cpu_count() // count, 1))}
        shared = threads | dict(os.environ) | {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        shared |= {RENDEZVOUS: f"file://{scratch.name}/rendezvous", "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": scratch.name}
        shared |= {"PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in sys.path)}
        for index in map(str, range(count)):
            own, theirs = Pipe()
            self._pipes.append(own)
            with theirs:
                serve = f"from tpu_detection.runtime.chip_process import serve; serve({theirs.fileno()}, {os.getpid()})"
                # In a session of its own, a terminal's Ctrl-C reaches it once, through `call`.
                child = subprocess.Popen(
                    [sys.executable, "-c", serve],
                    env=shared | {"RANK": index, "LOCAL_RANK": index},
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # What libraries print must not end up in a command's JSON.
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._children.append(child)

    @property
    def are_alive(self) -> bool:
        if any(child.poll() is not None for child in self._children):
            self.close()
        return self.close.alive

    def call(self, function: Callable[..., Any], *each: Sequence[Any], answer: Callable[..., Any] | None = None) -> Any:
        """Call `function` in every process, and return the list of results.

        each: for every argument of `function`, a sequence with one value for each process.
        answer: runs in this process whenever one of the others calls `chip_process.ask`.
        """
        level = logging.getLogger("tpu_detection").getEffectiveLevel()
        try:
            calls = [
                cloudpickle.dumps((os.getcwd(), level, function, [values[index] for values in each]))
                for index in range(len(self._pipes))
            ]
        except Exception as error:  # A Dataset or a model may hold anything.
            raise InputError(
                f"Each chip has a process of its own, and the data or the model cannot be sent there ({error}). Open "
                f"files in __getitem__, start your script with torchrun, or use one chip with {PROCESSES}=1."
            ) from error
        with self._lock:
            try:
                with self._passing_on_signals(raises=answer is None):
                    for pipe, call in zip(self._pipes, calls, strict=True):
                        with suppress(OSError):  # `_listen` reports a process that has died.
                            pipe.send_bytes(call)
                    return self._listen(answer)
            except BaseException:
                for child in self._children:
                    child.kill()
                self.close()
                raise

    def _listen(self, answer: Callable[..., Any] | None) -> list[Any]:
        results: dict[int, Any] = {}
        errors: list[BaseException] = []
        waiting, deadline = {pipe: index for index, pipe in enumerate(self._pipes)}, None
        first_sender: dict[str, int] = {}
        while waiting and (ready := wait(waiting, deadline and max(deadline - time.monotonic(), 0))):
            for pipe in (each for each in self._pipes if each in ready):
                index = waiting[pipe]
                try:
                    kind, value = pickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    kind, value = "error", self._death_of(index)
                if kind == "log" and first_sender.setdefault(value.getMessage(), index) == index:
                    logging.getLogger(value.name).handle(value)
                elif kind in ("stdout", "stderr"):
                    print(value, end="", file=getattr(sys, kind), flush=True)
                elif kind == "ask" and answer:
                    with suppress(ConnectionError):
                        pipe.send_bytes(cloudpickle.dumps(answer(*value)))
                elif kind == "result":
                    results[waiting.pop(pipe)] = value
                elif kind == "error":
                    del waiting[pipe]
                    errors.append(value)
                    deadline = deadline or time.monotonic() + _GRACE_SECONDS
        if errors:
            raise min(errors, key=lambda error: isinstance(error, PeerLost))
        return [results[index] for index in sorted(results)]

    def _death_of(self, index: int) -> InputError:
        status = self._children[index].wait()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        cause = " The usual cause is that the host ran out of memory." if status == -signal.SIGKILL else ""
        return InputError(
            f"The process for chip {index} {how}, so all were stopped.{cause} Run the same command to resume from "
            "the last checkpoint."
        )

    @contextmanager
    def _passing_on_signals(self, *, raises: bool) -> Iterator[None]:
        """Forward stop signals to the processes, which may save their work. A second Ctrl-C does not wait for that.

        raises: raise after a signal even if all return a result. Training does not, as its result reports the stop.
        """
        received: list[int] = []

        def pass_on(number: int, _: Any) -> None:
            if number == signal.SIGINT and received:
                raise KeyboardInterrupt
            received.append(number)
            for child in self._children:
                child.send_signal(number)
                child.send_signal(signal.SIGCONT)  # A suspended process would hold up the others.
            hurry()

        try:
            with allowing_hurry(), handling_signals(pass_on):
                yield
        except InputError:
            if not received:
                raise
            raises = True
        if received and raises:
            raise SystemExit(128 + signal.SIGTERM) if signal.SIGTERM in received else KeyboardInterrupt


def _end(children: list[subprocess.Popen[bytes]], pipes: list[Connection], scratch: Any) -> None:
    for pipe in pipes:
        pipe.close()  # An idle process takes that as its signal to exit.
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        child.kill()
        child.wait()
    scratch.cleanup()
