"""Gather values by index, and select the top k without a sort."""

from collections.abc import Sequence

import torch

from tpu_detection.backend.kernels.graph import Array, Graph

_BITS_PER_ROUND = 3
"""Reading the keys costs more than comparing them, so each round tries several bounds at once."""


def gather_rows(graph: Graph, values: Array, index: Array) -> Array:
    return graph.gather_rows(values, index)


def scatter_rows(graph: Graph, updates: Array, index: Array, *, shape: Sequence[int]) -> Array:
    return graph.scatter_rows(updates, index, shape)


def top_mask(graph: Graph, values: Array, k: Array) -> Array:
    """Mark exactly k[b] of the largest values in each row of [B, N] float32, by bisection. Ties go to the first."""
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
    """Find the k-th largest key, which must lie in [start, start + 2**bits), from its highest bit down."""
    rounds = -(-bits // _BITS_PER_ROUND)

    def settle(graph: Graph, number: Array, found: Array, keys: Array, k: Array) -> Sequence[Array]:
        shift = (graph.integer(rounds - 1) - number) * graph.integer(_BITS_PER_ROUND)
        return [_settled(graph, keys, k, found, shift, _BITS_PER_ROUND), keys, k]

    return graph.repeat(rounds, settle, [start, keys, k])


def _settled(graph: Graph, keys: Array, k: Array, found: Array, shift: Array, bits: int) -> Array:
    """Return `found` plus the highest digit at `shift` for which at least k keys still reach the result."""
    best = found
    for digit in range(1, 2**bits):
        bound = found + graph.broadcast(graph.integer(digit) << shift, graph.shape(found), [])
        counts = graph.reduce(graph.cast(keys >= graph.spread(bound, keys), torch.int32), "sum", [1])
        best = graph.where(counts >= k, bound, best)
    return best
