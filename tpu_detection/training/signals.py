"""Notice that a run should save and stop: a signal, or its time limit."""

import enum
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tpu_detection.errors import InputError


class Stop(enum.IntEnum):
    """Where hosts differ, the largest wins."""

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

    @property
    def reason(self) -> Stop:
        return max(self._signalled, Stop.OUT_OF_TIME if time.monotonic() > self._deadline else Stop.NO)

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """For as long as there is unsaved work. At any other time a signal may end the process as usual."""
        # Only the main thread can have handlers, and one that was set outside Python cannot be put back.
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        earlier = {each: handler for each in numbers if (handler := signal.getsignal(each)) is not None}
        for number in earlier:
            signal.signal(number, self._note)
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and self._signalled:
            raise KeyboardInterrupt  # The second Ctrl-C does not wait for the save.
        if number == signal.SIGINT:  # Not through logging, whose locks the interrupted code may hold.
            os.write(2, b"\nSaving after this step. A second Ctrl-C stops without saving.\n")
        self._signalled = Stop.TERMINATED if number == signal.SIGTERM else Stop.INTERRUPTED
