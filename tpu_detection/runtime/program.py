"""Run a step function as one XLA program, traced once for each set of input shapes.

Lazy tensors trace the whole step in Python every time, which for a detector takes about as long as a TPU needs
to run it. So the traced graph is kept and replayed, through the calls that torch_xla's own dynamo bridge uses.
"""

import logging
import os
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tpu_detection.backend import is_xla, mark_step
from tpu_detection.backend.xla import private
from tpu_detection.core.input_listeners import note_inputs
from tpu_detection.runtime import host_state
from tpu_detection.runtime.audit import device_round_trips
from tpu_detection.runtime.sharding import is_sharding

logger = logging.getLogger(__name__)

Module = TypeVar("Module", bound=nn.Module)

_TRACES_BEFORE_A_WARNING = 3
_SHARDINGS_AND_NUMBERS = re.compile(r"^.*xla::custom_sharding.*\n|%\d+|, ROOT=\d+", re.M)


class Program:
    """function: takes and returns nests of tensors, and may change the tensors of `state` in place.
    model: the modules that it runs. When an attribute of one changes, the function is traced anew.

    A function that depends on the host is traced in every call, with a warning. That is noticed at once if it leaves
    the device, draws from a global generator or changes an attribute. For any other cause, the second, fourth, eighth
    call and so on are traced again and compared with the first.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        state: Sequence[Tensor],
        device: torch.device,
        model: nn.Module | None = None,
    ) -> None:
        self._function, self._state, self._device, self._model = function, list(state), device, model
        self._graphs: dict[Hashable, _Graph] = {}
        self._attributes: dict[tuple[str, str], Hashable] = {}
        self._unreplayable_traces = 0
        self._varies = False

    def __call__(self, *arguments: Any) -> Any:
        """The arguments may be on the host. The result is on the device."""
        note_inputs(arguments)
        arguments = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self._device), arguments)
        if not is_xla(self._device):
            return self._function(*arguments)
        if not _replays():
            result = self._function(*arguments)
            mark_step(self._device)
            return result

        leaves = pytree.tree_leaves(arguments)
        shapes = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        variables = [*tensors_in(arguments), *self._state]
        _materialize(variables)
        if (attributes := host_state.attributes(self._model)) != self._attributes:
            self._graphs, self._attributes = {}, attributes
        if (graph := self._graphs.get(shapes)) and (graph.calls + 1).bit_count() > 1:
            return graph.run(graph.bind(variables, self._device), variables)
        return self._trace(arguments, shapes, variables)

    def _trace(self, arguments: Any, shapes: Hashable, variables: list[Tensor]) -> Any:
        trips = device_round_trips()  # This also waits for running programs, whose outputs have no handle yet.
        handles, generators = private.tensor_handles(variables), host_state.random_states()
        private.set_rng_seed(private.rng_seed(), "")  # Or earlier draws would be part of the graph.
        result = self._function(*arguments)
        attribute = host_state.first_change(self._attributes, host_state.attributes(self._model))
        generator = host_state.first_change(generators, host_state.random_states())
        earlier = self._graphs.pop(shapes, None)

        if device_round_trips() != trips:
            return self._run_unreplayed(result, "reads a value from the device, or has an op that falls back")
        if attribute and self._unreplayable_traces:  # Once, it may only have filled a cache.
            return self._run_unreplayed(
                result, f"changes the attribute {'.'.join(('model', *filter(None, attribute)))}"
            )
        if self._varies:
            return self._run_unreplayed(result, "depends on a Python value that changes")

        graph, operands = _Graph.capture(result, variables, handles)
        if attribute or generator:
            self._count_unreplayable(f"draws from {generator}")
        elif earlier and not graph.is_same(earlier):
            self._varies, self._unreplayable_traces = True, _TRACES_BEFORE_A_WARNING - 1
            stale = f", which up to {earlier.calls // 2} replayed calls have missed" if earlier.calls > 2 else ""
            self._count_unreplayable(f"depends on a Python value that changes{stale}")
        else:
            self._graphs[shapes], self._unreplayable_traces = earlier or graph, 0
            if earlier:
                return earlier.run(operands, variables)
        private.compile_graph([*(variables[index] for index in graph.changed), *tensors_in(result)], [])
        return graph.run(operands, variables)

    def _run_unreplayed(self, result: Any, reason: str) -> Any:
        self._count_unreplayable(reason)
        mark_step(self._device)
        return result

    def _count_unreplayable(self, reason: str) -> None:
        self._unreplayable_traces += 1
        if self._unreplayable_traces == _TRACES_BEFORE_A_WARNING:
            logger.warning(
                "The step %s. So it is traced anew in every call, which is slower than a replay. Keep such values in "
                "buffers, and draw random numbers on the device.",
                reason,
            )


@dataclass
class _Graph:
    key: bytes
    fingerprint: Hashable
    """Of the ops. Unlike `key` it leaves out the shardings, which weights gain in their first step."""
    operands: list[int | Tensor | None]
    """For each of the program's parameters: a variable's position, a constant, or None for the random seed."""
    changed: list[int]
    """The positions of the variables that the program updates. Its first outputs are their new values."""
    result: Any
    """The result's structure, with `Tensor` where an output goes."""
    calls: int = 0

    @staticmethod
    def capture(result: Any, variables: list[Tensor], handles: list[int]) -> tuple["_Graph", list[Tensor]]:
        """What was just traced, and the operands that it was traced on."""
        changed = [index for index, pending in enumerate(private.are_pending(variables)) if pending]
        outputs = [*(variables[index] for index in changed), *tensors_in(result)]
        ids, values = private.graph_inputs(outputs)
        position = {handle: index for index, handle in enumerate(handles)}
        operands = [
            None if id == private.seed_input_id() else position.get(handle, value)
            for id, handle, value in zip(ids, private.tensor_handles(values), values, strict=True)
        ]
        key = fingerprint = private.graph_hash(outputs)
        if is_sharding():
            fingerprint = hash(_SHARDINGS_AND_NUMBERS.sub("", private.graph_text(outputs)))
        structure = pytree.tree_map_only(Tensor, lambda _: Tensor, result)
        return _Graph(key, fingerprint, operands, changed, structure), values

    def is_same(self, other: "_Graph") -> bool:
        def same(own: Any, others: Any) -> bool:
            if not (isinstance(own, Tensor) and isinstance(others, Tensor)):
                return type(own) is type(others) and own == others
            is_shared = len(set(private.tensor_handles([own, others]))) == 1
            return is_shared or torch.allclose(own.cpu(), others.cpu(), rtol=0, atol=0, equal_nan=True)

        has_same_ops = (self.fingerprint, self.changed) == (other.fingerprint, other.changed)
        return has_same_ops and all(map(same, self.operands, other.operands))

    def bind(self, variables: list[Tensor], device: torch.device) -> list[Tensor]:
        return [
            private.seed_tensor(str(device))
            if operand is None
            else variables[operand]
            if isinstance(operand, int)
            else operand
            for operand in self.operands
        ]

    def run(self, operands: list[Tensor], variables: list[Tensor]) -> Any:
        self.calls += 1
        outputs = iter(private.run_graph(self.key, operands))
        for index in self.changed:
            variables[index].data = next(outputs)  # Under SPMD, `copy_` would leave an op to run.
        if any(operand is None for operand in self.operands):
            _advance_seed()
        return pytree.tree_map(lambda leaf: next(outputs) if leaf is Tensor else leaf, self.result)


def _replays() -> bool:
    """Setting TPU_DETECTION_REPLAY=0 traces every step, as plain torch_xla does."""
    if missing := private.missing_for_replay():
        warnings.warn(f"This torch_xla has no {missing[0]}, so every step is traced, which is slower.", stacklevel=1)
    return not missing and os.environ.get("TPU_DETECTION_REPLAY") != "0"


def _advance_seed() -> None:
    """Marking a step would do this. Any full-period generator serves, since XLA hashes the seed."""
    private.set_rng_seed((private.rng_seed() * 5 + 1) % 2**63, "")


def move_model(model: Module, device: torch.device) -> Module:
    """`model.to(device)`, but scalars such as batch norm's counters arrive as data too.

    torch_xla turns them into constants of the trace, and computing those would be a program of its own.
    """
    scalars = {name: buffer for name, buffer in model.named_buffers() if buffer.dim() == 0 and buffer.is_cpu}
    first_names: dict[int, str] = {}
    owners = {
        name: first_names.setdefault(id(each), name) for name, each in model.named_parameters(remove_duplicate=False)
    }
    model.to(device)
    for name, owner in owners.items():  # Moving to XLA gives each user of a shared weight a copy of its own.
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, model.get_parameter(owner))
    if is_xla(device) and scalars:
        uploaded = private.upload(list(scalars.values()), [str(device)] * len(scalars))
        for name, value in zip(scalars, uploaded, strict=True):
            model.get_buffer(name).data = value
    return model


def changed_by_trace(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of the tensors whose values are traced and not yet computed."""
    pending = private.are_pending(list(tensors))
    return [index for index, is_pending in enumerate(pending) if is_pending]


def _materialize(tensors: list[Tensor]) -> None:
    if waiting := [tensors[index] for index in changed_by_trace(tensors)]:
        private.compute(waiting, devices=[], wait=True, sync_xla_data=True)


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]
