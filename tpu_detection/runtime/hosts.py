"""What the processes of a job tell one another, on the CPU. Gradients never pass through here.

A host here is one process: torch_xla has one on each machine, and TorchTPU and GPUs have one for each chip.
Hosts that run different programs hang the slice, so every host must make the same calls in the same order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tpu_detection.backend.job import PATIENCE
from tpu_detection.backend.peers import reporting_lost_peers
from tpu_detection.errors import InputError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Hosts:
    index: int = 0
    count: int = 1
    group: Any = None

    @staticmethod
    @cache
    def connect(address: str, index: int, count: int) -> "Hosts":
        """address: a rendezvous of torch.distributed."""
        if not dist.is_initialized():
            dist.init_process_group("gloo", address, PATIENCE, count, index)
        return Hosts(index, count, dist.new_group(timeout=PATIENCE, backend="gloo"))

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
            with reporting_lost_peers():
                dist.all_gather_object(values, value, self.group)
        return values

    def most(self, *numbers: int) -> list[int]:
        """The largest of each number on any host. Cheap enough for every step."""
        values = torch.tensor(numbers, dtype=torch.int64)
        if self.count > 1:
            with reporting_lost_peers():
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
                outcome[1] = error
        with reporting_lost_peers():
            dist.broadcast_object_list(outcome, 0, self.group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


ONE_HOST = Hosts()
