"""Name the parts of a step, so that `tpu-detection compile` can report where the cycles go."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Observer = Callable[[str], AbstractContextManager[object]]

_observers: list[Observer] = []


def step_part(name: str) -> AbstractContextManager[object]:
    """Charge the ops in the `with` block to the part of that name. This does nothing outside `observe_parts`."""
    return _observers[-1](name) if _observers else nullcontext()


@contextmanager
def observe_parts(observer: Observer) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.pop()
