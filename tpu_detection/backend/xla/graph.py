"""`Graph` in XLA's graph builder, which is the only sound way to a while loop in torch_xla 2.9."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch_xla.core import xla_builder, xla_op_registry
from torch_xla.core.xla_builder import Op, Type

from tpu_detection.backend.kernels.graph import Graph, Kernel, Reduction, identity_of

_REDUCERS = {"or": Op.__or__, "min": Op.min, "max": Op.max, "sum": Op.__add__}


@cache
def as_op(kernel: Kernel) -> Callable[..., Tensor]:
    """Wrap the kernel as a function of XLA tensors. It is built once for each set of shapes and settings."""

    def build(*operands: Op, **settings: Any) -> Op:
        return kernel(BuilderGraph(operands[0]), *operands, **settings)

    return xla_op_registry.register(kernel.__name__, build)


class BuilderGraph(Graph):
    """Adds ops to the computation that the op `member` belongs to."""

    where: Any = staticmethod(Op.select)
    negated: Any = staticmethod(Op.__not__)
    minimum: Any = staticmethod(Op.min)
    maximum: Any = staticmethod(Op.max)
    reshape: Any = staticmethod(Op.reshape)
    broadcast: Any = staticmethod(Op.broadcast_in_dim)
    slice: Any = staticmethod(Op.slice_in_dim)

    def __init__(self, member: Op) -> None:
        self._builder = member.builder()

    def shape(self, array: Op) -> list[int]:
        return list(array.shape().sizes)

    def dtype(self, array: Op) -> torch.dtype:
        return Op.to_torch_type(array.shape().dtype)

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Op:
        scalar = Op.scalar(self._builder, value, dtype=Op.from_torch_type(dtype))
        return scalar.broadcast(shape) if shape else scalar

    def iota(self, shape: Sequence[int], axis: int) -> Op:
        return Op.iota(self._builder, xla_builder.mkshape(Type.S32, shape), axis)

    def cast(self, array: Op, dtype: torch.dtype) -> Op:
        return array.cast(Op.from_torch_type(dtype))

    def bits(self, floats: Op) -> Op:
        return floats.bitcast(Type.S32)

    def pad(self, array: Op, count: int) -> Op:
        return array.pad(self.full([], 0, self.dtype(array)), [[0, 0, 0], [0, count, 0]])

    def columns(self, array: Op, start: Op, count: int) -> Op:
        return array.dynamic_slice([self.integer(0), start], [self.shape(array)[0], count])

    def with_columns(self, array: Op, start: Op, columns: Op) -> Op:
        return array.dynamic_update_slice(columns, [self.integer(0), start])

    def gather_rows(self, values: Op, index: Op) -> Op:
        rest = self.shape(values)[2:]
        return xla_builder.mkop(
            "Gather",
            (values.op, self._with_rows(index).op),
            slice_sizes=[1, 1, *rest],
            offset_dims=list(range(2, 2 + len(rest))),
            collapsed_slice_dims=[0, 1],
            start_index_map=[0, 1],
            index_vector_dim=2,
        )

    def scatter_rows(self, updates: Op, index: Op, shape: Sequence[int]) -> Op:
        scalar = updates.shape().as_scalar()
        return self.full(shape, 0, self.dtype(updates)).scatter(
            self._with_rows(index),
            updates,
            xla_builder.create_computation("add", Op.__add__, [scalar, scalar]),
            update_window_dims=list(range(2, len(shape))),
            inserted_window_dims=[0, 1],
            scatter_dims_to_operand_dims=[0, 1],
            index_vector_dim=2,
        )

    def reduce(self, array: Op, reduction: Reduction, axes: Sequence[int]) -> Op:
        dtype = self.dtype(array)
        return array.reduce(self.full([], identity_of(reduction, dtype), dtype), _REDUCERS[reduction], axes)

    def loop(self, condition: Callable[..., Op], body: Callable[..., Sequence[Op]], state: Sequence[Op]) -> list[Op]:
        def computation(function: Callable[..., Any]) -> Callable[..., Op]:
            return Op.wrap_function(lambda *state: function(BuilderGraph(state[0]), *state))

        final = state[0].mkwhile(state, computation(condition), computation(body))
        return [final.get_tuple_element(index) for index in range(len(state))]

    def _with_rows(self, index: Op) -> Op:
        """Pair each index with an iota of its row, without which SPMD does not keep a gather local to each chip.

        PyTorch's own indexing hands it a constant, and it then copies the whole batch to every chip.
        """
        shape = [*self.shape(index), 1]
        return Op.concat_in_dim([self.iota(shape, 0), index.cast(Type.S32).reshape(shape)], 2)
