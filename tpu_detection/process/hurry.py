"""Put time limits on blocking calls once a signal has asked a run to save and stop. That state is a "hurry".

An alarm then interrupts the main thread inside `waiting_for` blocks. Without a stop signal, they have no limit.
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

_SHARE_AFTER_A_TIMEOUT = 0.2
"""The share of its time limit that a block gets if an earlier wait for the same thing has timed out."""


class _Alarm(BaseException):
    """Interrupts a block. It is not an Exception, since code that retries would swallow one."""


@dataclass
class _State:
    blocks: list[tuple[str, float]] = field(default_factory=list)
    timed_out: set[str] = field(default_factory=set)
    displaced: tuple[Any, tuple[float, float]] | None = None
    """The application's own SIGALRM handler and timer, saved during a hurry."""


_state = _State()


@contextmanager
def allowing_hurry() -> Iterator[None]:
    """End any hurry that begins in the block when the block ends."""
    try:
        yield
    finally:
        if _state.displaced and _is_main_thread():
            (handler, timer), _state.displaced = _state.displaced, None
            signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, *timer)
            _state.timed_out.clear()


def hurry() -> None:
    """Start enforcing the time limits. Call it from a signal handler."""
    if _state.displaced is None and hasattr(signal, "SIGALRM"):
        _state.displaced = signal.signal(signal.SIGALRM, _on_alarm), signal.setitimer(signal.ITIMER_REAL, 0)
        _set_alarm()


@contextmanager
def waiting_for(what: str, seconds: float) -> Iterator[None]:
    """During a hurry, end the block with a TimeoutError after `seconds`. If blocks nest, the innermost counts."""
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
        is_first = what not in _state.timed_out
        _state.timed_out.add(what)
        if is_first:
            logger.warning("The run was told to stop, so it is no longer waiting for %s.", what)
        raise TimeoutError(f"{what} did not answer in time") from None


def _set_alarm() -> None:
    if _state.displaced:
        what, seconds = _state.blocks[-1] if _state.blocks else ("", math.inf)
        seconds *= _SHARE_AFTER_A_TIMEOUT if what in _state.timed_out else 1
        signal.setitimer(signal.ITIMER_REAL, seconds if math.isfinite(seconds) else 0)


def _on_alarm(*_: Any) -> None:
    if _state.blocks:
        raise _Alarm


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
