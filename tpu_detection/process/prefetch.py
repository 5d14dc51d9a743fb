"""A `map` that works ahead in threads."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = min(max((os.cpu_count() or 1) - 1, 1), 16)
_ENDING_SECONDS, _LONGEST_WAIT = 2, 0.25


class Stalled(Exception):
    """An item's result did not come in time. The item is the exception's argument."""


def prefetch(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int = THREADS,
    *,
    ahead: int | None = None,
    patience: float | None = None,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item in order. This helps if `function` releases the GIL, as decoding does.

    ahead: how many items may be begun beyond the one that is asked for.
    patience: the seconds to wait for a result.

    A thread that hangs is left behind. Those of a ThreadPoolExecutor would keep the process from exiting.
    """
    tasks: SimpleQueue[tuple[Item, Future[Result]] | None] = SimpleQueue()
    pending: deque[tuple[Item, Future[Result]]] = deque()
    started: list[threading.Thread] = []

    def work() -> None:
        for item, future in iter(tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)
            del item, future  # An idle thread should hold no image.

    def oldest() -> Result:
        deadline = time.monotonic() + (patience or math.inf)
        # A signal that comes just before a wait does not interrupt it, so no wait is long.
        while not wait([pending[0][1]], _LONGEST_WAIT).done:
            if time.monotonic() > deadline:
                raise Stalled(pending[0][0])
        return pending.popleft()[1].result()

    try:
        for item in items:
            pending.append((item, Future()))
            tasks.put(pending[-1])
            if len(started) < threads:
                (thread := threading.Thread(target=work, name="tpu-detection-loader", daemon=True)).start()
                started.append(thread)
            if len(pending) > (ahead or threads + 1):
                yield oldest()
        while pending:
            yield oldest()
    finally:
        for _, future in pending:
            future.cancel()
        for _ in range(threads):
            tasks.put(None)
        deadline = time.monotonic() + _ENDING_SECONDS
        for thread in started:
            thread.join(max(deadline - time.monotonic(), 0))
