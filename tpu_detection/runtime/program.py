"""Run a step function as one XLA program, traced once for each set of input shapes.

Lazy tensors trace the whole step in Python every time, which for a detector takes about as long as a TPU needs
to run it. So the traced graph is kept and replayed, through the calls that torch_xla's own dynamo bridge uses.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tpu_detection.backend import is_xla, mark_step
from tpu_detection.input_shapes import note_inputs
from tpu_detection.runtime.audit import device_round_trips


class Program:
    """function: takes and returns nests of tensors, and may change the tensors of `state` in place.

    All else that it reads, such as a threshold or a module's mode, is fixed by the first call with those shapes.
    """

    def __init__(self, function: Callable[..., Any], state: Sequence[Tensor], device: torch.device) -> None:
        self._function = function
        self._state = list(state)
        self._device = device
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(self, *arguments: Any) -> Any:
        """The arguments may be on the host. The result is on the device."""
        note_inputs(arguments)
        arguments = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self._device), arguments)
        if not is_xla(self._device):
            return self._function(*arguments)

        leaves = pytree.tree_leaves(arguments)
        shapes = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        variables = [*tensors_in(arguments), *self._state]
        _materialize(variables)
        if shapes in self._graphs:
            graph = self._graphs[shapes]
            return graph.run(graph.bind(variables, self._device), variables)

        trips = device_round_trips()  # This also waits for running programs, whose outputs have no handle yet.
        handles = _xla()._get_tensors_handle(variables)
        result = self._function(*arguments)
        if device_round_trips() != trips:
            # An op left the device. A replay would reuse what it computed from this batch, so go on tracing.
            mark_step(self._device)
            return result
        self._graphs[shapes], operands = _Graph.capture(result, variables, handles)
        return self._graphs[shapes].run(operands, variables)


@dataclass
class _Graph:
    key: bytes
    operands: list[int | Tensor | None]
    """For each of the program's parameters: a variable's position, a constant, or None for the random seed."""
    changed: list[int]
    """The positions of the variables that the program updates. Its first outputs are their new values."""
    result: Any
    """The result's structure, with `Tensor` where an output goes."""

    @staticmethod
    def capture(result: Any, variables: list[Tensor], handles: list[int]) -> tuple["_Graph", list[Tensor]]:
        """Compile what was just traced. Also returns the operands that it was traced on."""
        xla = _xla()
        changed = [index for index, pending in enumerate(xla._check_tensor_need_materialization(variables)) if pending]
        outputs = [*(variables[index] for index in changed), *tensors_in(result)]
        ids, values = xla._get_tensors_xla_device_data_node(outputs)
        position = {handle: index for index, handle in enumerate(handles)}
        operands = [
            None if id == xla._get_seed_info_id() else position.get(handle, value)
            for id, handle, value in zip(ids, xla._get_tensors_handle(values), values, strict=True)
        ]
        key = xla._get_graph_hash(outputs)
        xla._xla_warm_up_cache(outputs, [])
        return _Graph(key, operands, changed, pytree.tree_map_only(Tensor, lambda _: Tensor, result)), values

    def bind(self, variables: list[Tensor], device: torch.device) -> list[Tensor]:
        return [
            _xla()._get_base_seed_as_tensor(str(device))
            if operand is None
            else variables[operand]
            if isinstance(operand, int)
            else operand
            for operand in self.operands
        ]

    def run(self, operands: list[Tensor], variables: list[Tensor]) -> Any:
        outputs = iter(_xla()._run_cached_graph(self.key, operands))
        for index in self.changed:
            variables[index].data = next(outputs)  # Under SPMD, `copy_` would leave an op to run.
        if any(operand is None for operand in self.operands):
            _advance_seed()
        return pytree.tree_map(lambda leaf: next(outputs) if leaf is Tensor else leaf, self.result)


def _advance_seed() -> None:
    """Marking a step would do this. Any full-period generator serves, since XLA hashes the seed."""
    _xla()._xla_set_rng_seed((_xla()._xla_get_rng_seed() * 5 + 1) % 2**63, "")


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    """`model.to(device)`, but scalars such as batch norm's counters arrive as data too.

    torch_xla turns them into constants of the trace, and computing those would be a program of its own.
    """
    scalars = {name: buffer for name, buffer in model.named_buffers() if buffer.dim() == 0 and buffer.is_cpu}
    model.to(device)
    if is_xla(device) and scalars:
        uploaded = _xla()._xla_tensors_from_aten(list(scalars.values()), [str(device)] * len(scalars))
        for name, value in zip(scalars, uploaded, strict=True):
            model.get_buffer(name).data = value
    return model


def changed_by_trace(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of the tensors whose values are traced and not yet computed."""
    pending = _xla()._check_tensor_need_materialization(list(tensors))
    return [index for index, is_pending in enumerate(pending) if is_pending]


def _materialize(tensors: list[Tensor]) -> None:
    if waiting := [tensors[index] for index in changed_by_trace(tensors)]:
        _xla()._xla_sync_multi(waiting, devices=[], wait=True, sync_xla_data=True)


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def _xla() -> Any:
    import torch_xla

    return torch_xla._XLAC
