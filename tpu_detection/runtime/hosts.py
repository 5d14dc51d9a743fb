"""What the hosts of a slice tell one another. Gradients never pass through here: XLA exchanges those.

Hosts that run different programs hang the slice, so every host must make the same calls in the same order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tpu_detection.errors import InputError

Value = TypeVar("Value")

# The others wait while one host downloads a data set or scores it. A host that dies is noticed at once.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class Hosts:
    index: int = 0
    count: int = 1
    group: Any = None

    @staticmethod
    def connect(address: str, index: int, count: int) -> "Hosts":
        """address: a rendezvous of torch.distributed."""
        if not dist.is_initialized():
            dist.init_process_group("gloo", address, _PATIENCE, count, index)
        return Hosts(index, count, dist.new_group(timeout=_PATIENCE, backend="gloo"))

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, items: Sequence[Value]) -> Sequence[Value]:
        """This host's items. Each belongs to exactly one host."""
        return items[self.index :: self.count]

    def gather(self, value: Value) -> list[Value]:
        """Every host's value, in the hosts' order."""
        values = [value] * self.count
        if self.count > 1:
            with _connected():
                dist.all_gather_object(values, value, self.group)
        return values

    def most(self, *numbers: int) -> list[int]:
        """The largest of each number on any host. Cheap enough for every step."""
        values = torch.tensor(numbers, dtype=torch.int64)
        if self.count > 1:
            with _connected():
                dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return values.tolist()

    def on_first(self, function: Callable[[], Value]) -> Value:
        """Call `function` on the first host alone. All get its result, or its InputError."""
        if self.count == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = function()
            except InputError as error:
                outcome[1] = str(error)
        with _connected():
            dist.broadcast_object_list(outcome, 0, self.group)
        if outcome[1] is not None:
            raise InputError(outcome[1])
        return outcome[0]


ONE_HOST = Hosts()


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(
            "Another host of the slice has stopped, and its log says why. Run the same command again on all hosts."
        ) from error
