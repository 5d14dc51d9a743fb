"""Handle the signals that ask a process to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Call `handler` on SIGTERM and SIGINT for the duration of the block."""
    # Only the main thread can have handlers, and one that was set outside Python cannot be put back.
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    earlier = {each: found for each in numbers if (found := signal.getsignal(each)) is not None}
    for number in earlier:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number, found in earlier.items():
            signal.signal(number, found)
