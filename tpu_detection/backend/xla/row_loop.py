"""Apply a function to one image of each chip at a time, in an XLA while loop.

The compiler then keeps that image's data in on-chip memory, and compiles the function once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_xla.core import xla_builder, xla_op_registry
from torch_xla.core.xla_builder import Op

from tpu_detection.backend import front_end_of, rows_per_chip
from tpu_detection.backend.xla import private
from tpu_detection.backend.xla.graph import BuilderGraph


def map_rows(function: Callable[..., Tensor], *tensors: Tensor, **settings: Any) -> Tensor:
    """Map `function` over the rows of tensors of one type. It must use all its arguments and create no constant."""
    rounds = rows_per_chip(len(tensors[0]))
    return _loop_op(*tensors, function=partial(function, **settings), rounds=rounds, dtype=tensors[0].dtype)


def _loop(*operands: Op, function: Callable[..., Tensor], rounds: int, dtype: torch.dtype) -> Op:
    shapes = [each.shape().sizes[1:] for each in operands]
    chips = operands[0].shape().sizes[0] // rounds
    samples = [xla_builder.create_placeholder_tensor((chips, *shape), dtype) for shape in shapes]
    sample_result = function(front_end_of(samples[0].device), *samples)
    context = private.lowering_context("row")
    context.build([sample_result])
    order = sorted(range(len(samples)), key=lambda index: context.tensor_parameter_id(samples[index]))
    body = xla_builder.computation_from_module_proto("row", context.hlo())
    row_shape = list(sample_result.shape[1:])

    def one_round(graph: BuilderGraph, number: Op, results: Op, *operands: Op) -> Sequence[Op]:
        def start(operand: Op) -> list[Op]:
            return [graph.integer(0), number, *[graph.integer(0)] * (len(operand.shape().sizes) - 2)]

        def row(operand: Op) -> Op:
            rest = operand.shape().sizes[2:]
            return operand.dynamic_slice(start(operand), [chips, 1, *rest]).reshape([chips, *rest])

        result = Op.call(body, [row(operands[index]) for index in order]).get_tuple_element(0)
        return [results.dynamic_update_slice(result.reshape([chips, 1, *row_shape]), start(results)), *operands]

    by_chip = [each.reshape([chips, rounds, *shape]) for each, shape in zip(operands, shapes, strict=True)]
    graph = BuilderGraph(operands[0])
    results = graph.repeat(rounds, one_round, [graph.full([chips, rounds, *row_shape], 0, dtype), *by_chip])
    return results.reshape([chips * rounds, *row_shape])


_loop_op = xla_op_registry.register("map_rows", _loop)
