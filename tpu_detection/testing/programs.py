"""Trace a function to StableHLO, the program that a TPU gets, and read it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager
from torch import Tensor

from tpu_detection.backend import TORCH_TPU
from tpu_detection.backend.torchtpu import private
from tpu_detection.backend.torchtpu.recorder import record
from tpu_detection.backend.tracing import without_tensors
from tpu_detection.runtime.offline.tracing import trace

_TO_PLAIN_OPS = "func.func(chlo-legalize-to-stablehlo,stablehlo-legalize-composite-to-call),inline,cse"


class TracedCall(NamedTuple):
    bytecode: bytes
    arguments: list[Tensor]
    """The program's arguments, copied to the host."""
    result: Any
    """The function's result, with `Tensor` where each output goes."""


def trace_call(function: Callable[[], Any]) -> TracedCall:
    """Trace `function` with the installed front end. It must return distinct device tensors, in any nesting."""
    if TORCH_TPU.chips():
        return _record_call(function)
    result = function()
    traced = trace(lambda: result, [], {})
    return TracedCall(traced.bytecode, [each.cpu() for each in traced.arguments], without_tensors(result))


def _record_call(function: Callable[[], Any]) -> TracedCall:
    recording = record(function, ())
    arguments = [each.source.cpu() for each in recording.inputs if each.source is not None]
    if recording.generator:
        arguments.append(private.generator_state(private.default_generator(0)).cpu())
    with private.recording():
        module = private.build_module(recording.returned, recording.placeholders)
    return TracedCall(private.module_bytecode(module), arguments, recording.result)


@contextmanager
def opened(bytecode: bytes) -> Iterator[Any]:
    """Yield the program as an MLIR module."""
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module: Any = stablehlo.deserialize_portable_artifact(context, bytecode)
        if TORCH_TPU.chips():  # It writes some divisions and matmuls as composites of StableHLO ops.
            stablehlo.register_stablehlo_passes()
            PassManager.parse(f"builtin.module({_TO_PLAIN_OPS})").run(module.operation)
        yield module


def operations(parent: Any) -> Iterator[Any]:
    """Yield every operation inside a module or an operation, at any depth, in order."""
    for region in parent.operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from operations(inner)


def kind(operation: Any) -> str:
    """Return the operation's name without its dialect, such as "divide"."""
    return operation.name.removeprefix("stablehlo.")


def element_type(value: Any) -> str:
    """Return the name of the value's element type, such as "f32" or "i1"."""
    return str(value.type.element_type)
