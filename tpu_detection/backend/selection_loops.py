"""Find each row's k largest values by bisection, with no sort."""

from collections.abc import Sequence

from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op, Type

from tpu_detection.backend.builder import integer, iota, repeat, spread


def _top_mask(values: Op, k: int) -> Op:
    """values: [B, N] float32. Marks exactly k of each row, and of equal values the first."""
    rows, count = values.shape().sizes
    bits = values.bitcast(Type.S32)
    # With a negative number's other bits flipped, the integers are ordered as the floats are.
    keys = (bits < bits.zeros_like()).select(bits ^ bits.scalar_like(2**31 - 1), bits)
    zeros = integer(keys, 0).broadcast([rows])
    start = _reaches(keys, zeros, k).select(zeros, zeros.scalar_like(-(2**31)))
    least = spread(_kth_largest(keys, k, start, bits=31), keys)

    earliness = keys.scalar_like(count) - iota(keys, [rows, count], 1)
    keys = (keys > least).select(keys.scalar_like(count + 1), (keys == least).select(earliness, keys.zeros_like()))
    return keys >= spread(_kth_largest(keys, k, zeros, bits=(count + 1).bit_length()), keys)


def _kth_largest(keys: Op, k: int, start: Op, bits: int) -> Op:
    """It lies in [start, start + 2**bits). Each round settles one bit, from the top."""

    def settle_bit(number: Op, found: Op, keys: Op) -> Sequence[Op]:
        bit = integer(number, 1) << (integer(number, bits - 1) - number)
        higher = found + bit.broadcast(found.shape().sizes)
        return [_reaches(keys, higher, k).select(higher, found), keys]

    return repeat(bits, [start, keys], settle_bit)


def _reaches(keys: Op, bound: Op, k: int) -> Op:
    counts = (keys >= spread(bound, keys)).cast(Type.S32).reduce(integer(keys, 0), Op.__add__, [1])
    return counts >= counts.scalar_like(k)


top_mask = xla_op_registry.register("top_mask", _top_mask)
