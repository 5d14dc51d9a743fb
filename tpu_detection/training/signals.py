"""Notice that a run should save and stop: a signal, or its time limit."""

import enum
import math
import os
import signal
import time
from contextlib import AbstractContextManager
from typing import Any

from tpu_detection.core.signals import handling_signals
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

    def deferring_signals(self) -> AbstractContextManager[None]:
        """For as long as there is unsaved work. At any other time a signal may end the process as usual."""
        return handling_signals(self._note)

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and self._signalled:
            raise KeyboardInterrupt  # The second Ctrl-C does not wait for the save.
        if number == signal.SIGINT and os.environ.get("LOCAL_RANK", "0") == "0":
            # Not through logging, whose locks the interrupted code may hold.
            os.write(2, b"\nSaving after this step. A second Ctrl-C stops without saving.\n")
        self._signalled = Stop.TERMINATED if number == signal.SIGTERM else Stop.INTERRUPTED
