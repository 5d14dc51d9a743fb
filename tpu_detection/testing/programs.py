"""Trace a function to StableHLO, the program that a TPU gets, and read it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from torch import Tensor
from torch.utils import _pytree as pytree

from tpu_detection.runtime.offline.tracing import trace


class TracedCall(NamedTuple):
    bytecode: bytes
    arguments: list[Tensor]
    """The program's, on the host."""
    result: Any
    """The function's result, with `Tensor` where each output goes."""


def trace_call(function: Callable[[], Any]) -> TracedCall:
    """function: computes a nest of distinct XLA tensors."""
    result = function()
    traced = trace(lambda: result, [], {})
    structure = pytree.tree_map_only(Tensor, lambda _: Tensor, result)
    return TracedCall(traced.bytecode, [each.cpu() for each in traced.arguments], structure)


@contextmanager
def opened(bytecode: bytes) -> Iterator[Any]:
    """The program as an MLIR module."""
    with mlir.make_ir_context() as context, ir.Location.unknown():
        yield stablehlo.deserialize_portable_artifact(context, bytecode)


def operations(parent: Any) -> Iterator[Any]:
    """All that a module or an operation holds, at any depth, in order."""
    for region in parent.operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from operations(inner)


def kind(operation: Any) -> str:
    """Such as "divide"."""
    return operation.name.removeprefix("stablehlo.")


def element_type(value: Any) -> str:
    """Such as "f32" or "i1"."""
    return str(value.type.element_type)
