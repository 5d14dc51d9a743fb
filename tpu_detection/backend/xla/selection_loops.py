"""Find each row's k largest values by bisection, with no sort."""

from collections.abc import Sequence

from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op, Type

from tpu_detection.backend.xla.builder import integer, iota, repeat, spread

_BITS_A_ROUND = 3
"""Reading the keys costs more than comparing them, so each round tries several bounds at once."""


def _top_mask(values: Op, k: Op) -> Op:
    """values: [B, N] float32. k: [B]. Marks exactly k of each row, and of equal values the first."""
    rows, count = values.shape().sizes
    bits = values.bitcast(Type.S32)
    # With a negative number's other bits flipped, the integers are ordered as the floats are.
    keys = (bits < bits.zeros_like()).select(bits ^ bits.scalar_like(2**31 - 1), bits)
    lowest = integer(keys, -(2**31)).broadcast([rows])
    least = spread(_kth_largest(keys, k, _settled(keys, k, lowest, integer(keys, 30), bits=2), bits=30), keys)

    earliness = keys.scalar_like(count) - iota(keys, [rows, count], 1)
    keys = (keys > least).select(keys.scalar_like(count + 1), (keys == least).select(earliness, keys.zeros_like()))
    return keys >= spread(_kth_largest(keys, k, lowest.zeros_like(), bits=(count + 1).bit_length()), keys)


def _kth_largest(keys: Op, k: Op, start: Op, bits: int) -> Op:
    """It lies in [start, start + 2**bits). Its bits are settled from the top."""
    rounds = -(-bits // _BITS_A_ROUND)

    def settle(number: Op, found: Op, keys: Op, k: Op) -> Sequence[Op]:
        shift = (integer(number, rounds - 1) - number) * integer(number, _BITS_A_ROUND)
        return [_settled(keys, k, found, shift, _BITS_A_ROUND), keys, k]

    return repeat(rounds, [start, keys, k], settle)


def _settled(keys: Op, k: Op, found: Op, shift: Op, bits: int) -> Op:
    """`found`, with the highest digit at `shift` that k keys still reach."""
    best = found
    for digit in range(1, 2**bits):
        bound = found + (integer(shift, digit) << shift).broadcast(found.shape().sizes)
        counts = (keys >= spread(bound, keys)).cast(Type.S32).reduce(integer(keys, 0), Op.__add__, [1])
        best = (counts >= k).select(bound, best)
    return best


top_mask = xla_op_registry.register("top_mask", _top_mask)
