"""RoIAlign's matmuls in bf16, in the forms that cost a TPU the fewest cycles.

In the equations: b images, r RoIs, y and x cells, p and q bins, c channels.
"""

from collections.abc import Sequence
from typing import Protocol

from tpu_detection.backend.kernels.graph import Array, Graph


class MatmulOps(Protocol):
    """The ops that the forward pass needs. They are not part of `Graph`, since torch_xla's builder has no barrier."""

    def einsum(self, equation: str, first: Array, second: Array) -> Array: ...

    def computed_together(self, *arrays: Array) -> Sequence[Array]: ...

    def concatenate(self, arrays: list[Array], axis: int) -> Array: ...


def pool_image(ops: MatmulOps, values: Array, down: Array, across: Array, *, most: int) -> Array:
    """Apply `pool_tile` to `most` RoIs at a time."""
    (values,) = ops.computed_together(values)  # Otherwise every tile reads the plane from main memory.
    tiles: list[Array] = []
    for start in range(0, down.shape[1], most):
        if tiles:  # Otherwise XLA makes the lines of all tiles first, and they no longer fit.
            tiles[-1], across = ops.computed_together(tiles[-1], across)
        tiles.append(pool_tile(ops, values, down[:, start : start + most], across[:, start : start + most]))
    return ops.concatenate(tiles, 1)


def pool_tile(ops: MatmulOps, values: Array, down: Array, across: Array) -> Array:
    return ops.einsum("brpy,brqyc->brpqc", down, ops.einsum("brqx,byxc->brqyc", across, values))


def spread_rows(graph: Graph, weights: Array, bins: Array) -> Array:
    """Compute einsum("brpy,brpqc->brqyc", weights, bins) as elementwise ops, which XLA fuses into the next matmul.

    In PyTorch's own ops torch_xla would widen every term to float32, at twice the cycles.
    """
    batch, rois, rows, columns, channels = graph.shape(bins)
    shape = [batch, rois, columns, graph.shape(weights)[3], channels]

    def row_of(operand: Array, row: int, axes: list[int]) -> Array:
        values = graph.reshape(graph.slice(operand, row, row + 1, 2), [shape[axis] for axis in axes])
        return graph.broadcast(values, shape, axes)

    terms = [row_of(weights, row, [0, 1, 3]) * row_of(bins, row, [0, 1, 2, 4]) for row in range(rows)]
    return sum(terms[1:], terms[0])
