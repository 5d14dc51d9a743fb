"""A small matrix product written as elementwise bf16 ops, which the TPU compiler fuses into the product after it.

In PyTorch's own ops torch_xla would widen every term to float32, at twice the cycles.
"""

from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op


def _spread_rows(weights: Op, bins: Op) -> Op:
    """einsum("brpy,brpqc->brqyc", weights, bins)."""
    batch, rois, rows, columns, channels = bins.shape().sizes
    shape = [batch, rois, columns, weights.shape().sizes[3], channels]

    def row_of(operand: Op, row: int, axes: list[int]) -> Op:
        values = operand.slice_in_dim(row, row + 1, 2).reshape([shape[axis] for axis in axes])
        return values.broadcast_in_dim(shape, axes)

    terms = [row_of(weights, row, [0, 1, 3]) * row_of(bins, row, [0, 1, 2, 4]) for row in range(rows)]
    return sum(terms[1:], terms[0])


spread_rows = xla_op_registry.register("spread_rows", _spread_rows)
