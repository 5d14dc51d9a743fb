"""Trace a step to StableHLO without running it, with each op named after the stage that made it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tpu_detection.backend.tracing import tensors_in
from tpu_detection.backend.xla import private
from tpu_detection.backend.xla.tracer import changed_by_trace
from tpu_detection.core.step_parts import observe_parts, step_part

SCOPE_PREFIX = "stage_"


class Traced(NamedTuple):
    text: str
    bytecode: bytes
    """The same program, with the stage names."""
    arguments: Sequence[Tensor]
    batched: Sequence[int]
    """The indices of the arguments that hold the batch."""


def stage_in(op_name: str) -> str | None:
    """Return the innermost stage in the name of a traced op."""
    names = re.findall(rf"{SCOPE_PREFIX}([a-z]+)", op_name)
    return names[-1] if names else None


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an XLA tensor that can be traced, and takes no memory."""
    from torch_xla.core import xla_builder

    return xla_builder.create_placeholder_tensor(tuple(shape), dtype)


def trace(
    function: Callable[[], Any], state: Sequence[Tensor], module_stages: Mapping[nn.Module, str], batch: Any = ()
) -> Traced:
    """Return the program that `Program` would run for `function`. The tensors in `state` are unusable afterwards.

    module_stages: stages to mark around modules whose code is not ours.
    batch: the inputs, in any nesting, whose rows a slice splits among its chips.
    """
    from torch_xla.core import xla_model

    scopes = _Scopes()
    with ExitStack() as stack:
        private.set_ir_debug(True)
        stack.callback(private.set_ir_debug, False)
        stack.enter_context(observe_parts(scopes.forward))
        for module, name in module_stages.items():
            _mark_module(module, name, stack)
        with scopes:
            result = function()
        outputs: Any = outputs_of(result, state)
        handles = private.tensor_handles
        arguments = private.graph_inputs(outputs)[1]
        numbers = {handle: number for number, handle in enumerate(handles(arguments))}
        batched = [numbers[handle] for handle in handles(tensors_in(batch)) if handle in numbers]
        return Traced(xla_model.get_stablehlo(outputs), xla_model.get_stablehlo_bytecode(outputs), arguments, batched)


def outputs_of(result: Any, state: Sequence[Tensor]) -> list[Tensor]:
    """Return the outputs of a traced call's program: the state that it changed, and then its result."""
    return [*(state[index] for index in changed_by_trace(state)), *tensors_in(result)]


def _mark_module(module: nn.Module, name: str, stack: ExitStack) -> None:
    inside = ExitStack()

    def enter(*_: Any) -> None:
        inside.enter_context(step_part(name))

    stack.enter_context(module.register_forward_pre_hook(enter))
    stack.enter_context(module.register_forward_hook(lambda *_: inside.close()))


class _Scopes(TorchFunctionMode):
    """Opens an XLA name scope for each stage, and opens it again around the gradients of that stage's ops."""

    def __init__(self) -> None:
        super().__init__()
        # Autograd numbers its nodes as it makes them, so a stage owns a range of numbers. Inner stages come first.
        self._ranges: list[tuple[range, str]] = []

    @contextmanager
    def forward(self, name: str) -> Iterator[None]:
        first = torch.autograd._get_sequence_nr()
        with _scope(name):
            yield
        self._ranges.append((range(first, torch.autograd._get_sequence_nr()), name))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            self._mark_gradients([output.grad_fn for output in pytree.tree_leaves(args[0])])
        return func(*args, **(kwargs or {}))

    def _mark_gradients(self, pending: list[Any]) -> None:
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if name := next((name for numbers, name in self._ranges if node._sequence_nr() in numbers), None):
                _mark_node(node, name)


def _mark_node(node: Any, name: str) -> None:
    inside = ExitStack()

    def enter(*_: Any) -> None:
        inside.enter_context(_scope(name))

    node.register_prehook(enter)
    node.register_hook(lambda *_: inside.close())


@contextmanager
def _scope(name: str) -> Iterator[None]:
    # The scope is open for as long as this object lives.
    scope = private.push_scope(SCOPE_PREFIX + name)
    try:
        yield
    finally:
        del scope
