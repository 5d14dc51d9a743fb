"""Exchange small values between the processes of a job, on the CPU. Gradients never pass through here.

A host here is one process: torch_xla has one on each machine, and TorchTPU and GPUs have one for each chip.
Hosts that run different programs hang the slice, so every host must make the same calls in the same order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tpu_detection.backend.job import TIMEOUT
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
        """Join the other hosts at `address`, which is an `init_method` of torch.distributed."""
        if not dist.is_initialized():
            dist.init_process_group("gloo", address, TIMEOUT, count, index)
        return Hosts(index, count, dist.new_group(timeout=TIMEOUT, backend="gloo"))

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, items: Sequence[Value]) -> Sequence[Value]:
        """Return this host's share of the items. Each item goes to exactly one host."""
        return items[self.index :: self.count]

    def gather(self, value: Value) -> list[Value]:
        """Return every host's value, in the hosts' order."""
        values = [value] * self.count
        if self.count > 1:
            with reporting_lost_peers():
                dist.all_gather_object(values, value, self.group)
        return values

    def most(self, *numbers: int) -> list[int]:
        """Return the maximum of each number over all hosts. This is cheap enough for every step."""
        values = torch.tensor(numbers, dtype=torch.int64)
        if self.count > 1:
            with reporting_lost_peers():
                dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return values.tolist()

    def on_first(self, function: Callable[[], Value]) -> Value:
        """Call `function` only on the first host. Every host returns its result, or raises its InputError."""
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
