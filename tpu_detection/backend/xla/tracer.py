"""Keep the graph that torch_xla has traced, and run it again through the calls that its own dynamo bridge uses.

Lazy tensors trace the whole step in Python every time, which for a detector takes about as long as a TPU needs to
run it.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tpu_detection.backend.tracing import tensors_in, with_tensors, without_tensors
from tpu_detection.backend.xla import private
from tpu_detection.backend.xla.sharding import is_sharding

_SHARDINGS_AND_NUMBERS = re.compile(r"^.*xla::custom_sharding.*\n|%\d+|, ROOT=\d+", re.M)


@dataclass
class LazyTracer:
    function: Callable[..., Any]
    device: torch.device

    def prepare(self, variables: list[Tensor]) -> None:
        if waiting := [variables[index] for index in changed_by_trace(variables)]:
            private.compute(waiting, devices=[], wait=True, sync_xla_data=True)

    def trace(self, arguments: Any, variables: list[Tensor]) -> "_Trace":
        return _Trace(self, arguments, variables)


class _Trace:
    def __init__(self, tracer: LazyTracer, arguments: Any, variables: list[Tensor]) -> None:
        trips = _round_trips()  # This also waits for running programs, whose outputs have no handle yet.
        self._variables, self._handles, self._device = variables, private.tensor_handles(variables), tracer.device
        private.set_rng_seed(private.rng_seed(), "")  # Otherwise earlier draws would be part of the graph.
        self._result = tracer.function(*arguments)
        self.left_device = _round_trips() != trips

    def replay(self) -> "_Graph":
        changed = changed_by_trace(self._variables)
        self._outputs = outputs = [*(self._variables[index] for index in changed), *tensors_in(self._result)]
        ids, self._operands = private.graph_inputs(outputs)
        position = {handle: index for index, handle in enumerate(self._handles)}
        operands = [
            None if id == private.seed_input_id() else position.get(handle, value)
            for id, handle, value in zip(ids, private.tensor_handles(self._operands), self._operands, strict=True)
        ]
        key = fingerprint = private.graph_hash(outputs)
        if is_sharding():
            fingerprint = hash(_SHARDINGS_AND_NUMBERS.sub("", private.graph_text(outputs)))
        self._own = _Graph(key, fingerprint, operands, changed, without_tensors(self._result), self._device)
        return self._own

    def run(self, replay: "_Graph", *, once: bool) -> Any:
        if replay is self._own:
            private.compile_graph(self._outputs, [])
        return replay.run_on(self._operands, self._variables)

    def run_unreplayed(self) -> Any:
        import torch_xla

        torch_xla.sync()
        return self._result


@dataclass
class _Graph:
    key: bytes
    fingerprint: Hashable
    """A hash of the ops. Unlike `key` it leaves out the shardings, which weights gain in their first step."""
    operands: list[int | Tensor | None]
    """The source of each program parameter: a variable's position, a constant, or None for the random seed."""
    changed: list[int]
    """The positions of the variables that the program updates. Its first outputs are their new values."""
    result: Any
    """The result's structure, with `Tensor` where an output goes."""
    device: torch.device

    def is_same(self, other: "_Graph") -> bool:
        def same(own: Any, others: Any) -> bool:
            if not (isinstance(own, Tensor) and isinstance(others, Tensor)):
                return type(own) is type(others) and own == others
            is_shared = len(set(private.tensor_handles([own, others]))) == 1
            return is_shared or torch.allclose(own.cpu(), others.cpu(), rtol=0, atol=0, equal_nan=True)

        has_same_ops = (self.fingerprint, self.changed) == (other.fingerprint, other.changed)
        return has_same_ops and all(map(same, self.operands, other.operands))

    def run(self, variables: list[Tensor]) -> Any:
        operands = [
            private.seed_tensor(str(self.device))
            if operand is None
            else variables[operand]
            if isinstance(operand, int)
            else operand
            for operand in self.operands
        ]
        return self.run_on(operands, variables)

    def run_on(self, operands: list[Tensor], variables: list[Tensor]) -> Any:
        outputs = iter(private.run_graph(self.key, operands))
        for index in self.changed:
            variables[index].data = next(outputs)  # Under SPMD, `copy_` would leave an op to run.
        if any(operand is None for operand in self.operands):
            _advance_seed()
        return with_tensors(self.result, outputs)


def changed_by_trace(tensors: Sequence[Tensor]) -> list[int]:
    """Return the positions of the tensors whose values are traced and not yet computed."""
    return [index for index, is_pending in enumerate(private.are_pending(list(tensors))) if is_pending]


def _round_trips() -> int:
    """Wait for the device, and return how many programs this process has run plus how many reads it has made."""
    private.wait_for_devices([])
    return private.executions() + private.samples("TransferFromDeviceTime")


def _advance_seed() -> None:
    """Advance the seed, as marking a step would. Any full-period generator will do, since XLA hashes the seed."""
    private.set_rng_seed((private.rng_seed() * 5 + 1) % 2**63, "")
