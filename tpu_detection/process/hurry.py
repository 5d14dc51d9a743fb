"""Once a signal has asked a run to save and stop, keep whatever hangs from holding that up.

An alarm interrupts the main thread, in the blocks that allow it. Without such a signal they have no limit.
"""

import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

logger = logging.getLogger(__name__)

_AFTER_A_MISS = 0.2
"""The share of its time that a block gets when another has already waited in vain for the same thing."""


class _Alarm(BaseException):
    """No Exception, or code that retries would swallow it."""


@dataclass
class _State:
    blocks: list[tuple[str, float]] = field(default_factory=list)
    missed: set[str] = field(default_factory=set)
    displaced: tuple[Any, tuple[float, float]] | None = None
    """During a hurry: the program's own handler and timer."""


_state = _State()


@contextmanager
def allowing_hurry() -> Iterator[None]:
    """A hurry that begins in the block ends with it."""
    try:
        yield
    finally:
        if _state.displaced and _is_main_thread():
            (handler, timer), _state.displaced = _state.displaced, None
            signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, *timer)
            _state.missed.clear()


def hurry() -> None:
    """For a signal's handler to call."""
    if _state.displaced is None and hasattr(signal, "SIGALRM"):
        _state.displaced = signal.signal(signal.SIGALRM, _ring), signal.setitimer(signal.ITIMER_REAL, 0)
        _set_alarm()


@contextmanager
def waiting_for(what: str, seconds: float) -> Iterator[None]:
    """In a hurry, the block is ended by a TimeoutError after that long. Of nested blocks the innermost counts."""
    if not _is_main_thread():
        yield
        return
    try:
        try:
            _state.blocks.append((what, seconds))
            _set_alarm()
            yield
        finally:
            _state.blocks.pop()
            _set_alarm()
    except _Alarm:
        is_first = what not in _state.missed
        _state.missed.add(what)
        if is_first:
            logger.warning("The run was told to stop, so it waits no longer for %s.", what)
        raise TimeoutError(f"{what} did not answer in time") from None


def _set_alarm() -> None:
    if _state.displaced:
        what, seconds = _state.blocks[-1] if _state.blocks else ("", math.inf)
        seconds *= _AFTER_A_MISS if what in _state.missed else 1
        signal.setitimer(signal.ITIMER_REAL, seconds if math.isfinite(seconds) else 0)


def _ring(*_: Any) -> None:
    if _state.blocks:
        raise _Alarm


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
