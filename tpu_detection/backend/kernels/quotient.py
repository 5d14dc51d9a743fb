"""A float32 division that rounds as a CPU's does, from operations that a TPU rounds correctly.

A TPU multiplies by an approximate reciprocal, so 21 / 7 may come out above 3. Its sums and products are exact to
the last bit, which is enough to compute that error and remove it.
"""

from typing import Any

SPLIT = 2.0**12
"""Cuts a float32's 24 bits in two, so that products of the halves are exact."""


def corrected_quotient(numerator: Any, divisor: Any, reciprocal: Any, split: Any) -> Any:
    """For tensors and for a kernel's arrays. reciprocal: 1 / divisor, as the device gives it. split: `SPLIT`.

    The result is correctly rounded where the divisor is a whole number of up to a few hundred. Otherwise fewer than
    one quotient in a thousand is off in its last bit.
    """

    def leading_bits(value: Any) -> Any:
        shifted = value * split
        return (value + shifted) - shifted

    estimate, leading = leading_bits(numerator * reciprocal), leading_bits(divisor)
    residual = (numerator - estimate * leading) - estimate * (divisor - leading)
    return estimate + residual * reciprocal
