"""Notice that a run should save and stop: a signal, or its time limit."""

import enum
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tpu_detection.errors import InputError
from tpu_detection.process.hurry import allowing_hurry, hurry
from tpu_detection.process.signals import handling_signals


class Stop(enum.IntEnum):
    """A reason to stop. If the hosts have different reasons, the largest wins."""

    NO = 0
    OUT_OF_TIME = 1
    FAILED = 2
    INTERRUPTED = 3
    TERMINATED = 4


class StopRequest:
    def __init__(self, max_hours: float | None) -> None:
        if max_hours is not None and not max_hours > 0:
            raise InputError(f"--max-hours is {max_hours}. Give a number above 0, such as 8.5.")
        self._deadline = time.monotonic() + 3600 * (max_hours or math.inf)
        self._signalled = Stop.NO
        self._previous_handler: Any = None

    @property
    def reason(self) -> Stop:
        return max(self._signalled, Stop.OUT_OF_TIME if time.monotonic() > self._deadline else Stop.NO)

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Turn signals into requests to stop, while there is unsaved work. At other times they end the process."""
        self._previous_handler = signal.getsignal(signal.SIGTERM)
        with handling_signals(self._note):
            yield

    @contextmanager
    def exiting_on_sigterm(self) -> Iterator[None]:
        """Suspend `deferring_signals` for SIGTERM, during a long call of native code while nothing is unsaved."""
        is_deferred = signal.getsignal(signal.SIGTERM) == self._note
        if is_deferred:
            signal.signal(signal.SIGTERM, self._previous_handler)
        try:
            yield
        finally:
            if is_deferred:
                signal.signal(signal.SIGTERM, self._note)

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and self._signalled:
            raise KeyboardInterrupt  # The second Ctrl-C does not wait for the save.
        if number == signal.SIGINT and os.environ.get("LOCAL_RANK", "0") == "0":
            # Not through logging, whose locks the interrupted code may hold.
            os.write(2, b"\nSaving after this step. A second Ctrl-C stops without saving.\n")
        self._signalled = Stop.TERMINATED if number == signal.SIGTERM else Stop.INTERRUPTED
        hurry()


@contextmanager
def stoppable() -> Iterator[None]:
    """Wrap a whole run so that signals can stop it, even as a container's PID 1, which ignores SIGTERM by default."""

    def end(number: int, _: Any) -> None:
        raise SystemExit(128 + number) if number == signal.SIGTERM else KeyboardInterrupt

    ignores_sigterm = os.getpid() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with allowing_hurry(), handling_signals(end) if ignores_sigterm else nullcontext():
        yield
