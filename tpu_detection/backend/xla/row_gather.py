"""Index each row by its own indices, in the form that SPMD can keep on each chip.

The partitioner must see an iota beside the indices. PyTorch's indexing hands it a constant, and it then gathers
the whole batch onto every chip.
"""

from typing import Any

import torch
from torch import Tensor
from torch_xla.core import xla_builder, xla_op_registry
from torch_xla.core.xla_builder import Op, Type

from tpu_detection.backend.xla.builder import iota


class RowGather(torch.autograd.Function):
    """values: [B, N, ...]. index: [B, ...]."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, list(values.shape)
        return _gather_op(values, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _scatter_op(gradient, ctx.index, shape=ctx.shape), None


def gather_rows(values: Op, index: Op) -> Op:
    rank, rest = len(index.shape().sizes), values.shape().sizes[2:]
    return xla_builder.mkop(
        "Gather",
        (values.op, _with_rows(index).op),
        slice_sizes=[1, 1, *rest],
        offset_dims=list(range(rank, rank + len(rest))),
        collapsed_slice_dims=[0, 1],
        start_index_map=[0, 1],
        index_vector_dim=rank,
    )


def _scatter(updates: Op, index: Op, shape: list[int]) -> Op:
    rank, dtype = len(index.shape().sizes), updates.shape().dtype
    scalar = xla_builder.mkshape(dtype, [])
    return (
        Op.scalar(updates.builder(), 0, dtype=dtype)
        .broadcast(shape)
        .scatter(
            _with_rows(index),
            updates,
            xla_builder.create_computation("add", Op.__add__, [scalar, scalar]),
            update_window_dims=list(range(rank, len(updates.shape().sizes))),
            inserted_window_dims=[0, 1],
            scatter_dims_to_operand_dims=[0, 1],
            index_vector_dim=rank,
        )
    )


def _with_rows(index: Op) -> Op:
    shape = [*index.shape().sizes, 1]
    return Op.concat_in_dim([iota(index, shape, 0), index.cast(Type.S32).reshape(shape)], len(shape) - 1)


_gather_op = xla_op_registry.register("row_gather", gather_rows)
_scatter_op = xla_op_registry.register("row_scatter", _scatter)
