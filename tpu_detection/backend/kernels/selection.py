"""Pick values by their index, or by their size with no sort."""

from collections.abc import Sequence

import torch

from tpu_detection.backend.kernels.graph import Array, Graph

_BITS_A_ROUND = 3
"""Reading the keys costs more than comparing them, so each round tries several bounds at once."""


def gather_rows(graph: Graph, values: Array, index: Array) -> Array:
    return graph.gather_rows(values, index)


def scatter_rows(graph: Graph, updates: Array, index: Array, *, shape: Sequence[int]) -> Array:
    return graph.scatter_rows(updates, index, shape)


def top_mask(graph: Graph, values: Array, k: Array) -> Array:
    """values: [B, N] float32. k: [B]. Marks exactly k of each row by bisection, and of equal values the first."""
    rows, count = graph.shape(values)
    bits = graph.bits(values)
    zero, lowest = graph.full_like(bits, 0), graph.full([rows], -(2**31), torch.int32)
    # With a negative number's other bits flipped, the integers are ordered as the floats are.
    keys = graph.where(bits < zero, bits ^ graph.full_like(bits, 2**31 - 1), bits)
    start = _settled(graph, keys, k, lowest, graph.integer(30), bits=2)
    least = graph.spread(_kth_largest(graph, keys, k, start, bits=30), keys)

    earliness = graph.full_like(keys, count) - graph.iota([rows, count], 1)
    keys = graph.where(keys > least, graph.full_like(keys, count + 1), graph.where(keys == least, earliness, zero))
    least = _kth_largest(graph, keys, k, graph.full_like(lowest, 0), bits=(count + 1).bit_length())
    return keys >= graph.spread(least, keys)


def _kth_largest(graph: Graph, keys: Array, k: Array, start: Array, bits: int) -> Array:
    """It lies in [start, start + 2**bits). Its bits are settled from the top."""
    rounds = -(-bits // _BITS_A_ROUND)

    def settle(graph: Graph, number: Array, found: Array, keys: Array, k: Array) -> Sequence[Array]:
        shift = (graph.integer(rounds - 1) - number) * graph.integer(_BITS_A_ROUND)
        return [_settled(graph, keys, k, found, shift, _BITS_A_ROUND), keys, k]

    return graph.repeat(rounds, settle, [start, keys, k])


def _settled(graph: Graph, keys: Array, k: Array, found: Array, shift: Array, bits: int) -> Array:
    """`found`, with the highest digit at `shift` that k keys still reach."""
    best = found
    for digit in range(1, 2**bits):
        bound = found + graph.broadcast(graph.integer(digit) << shift, graph.shape(found), [])
        counts = graph.reduce(graph.cast(keys >= graph.spread(bound, keys), torch.int32), "sum", [1])
        best = graph.where(counts >= k, bound, best)
    return best
