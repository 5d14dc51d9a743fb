"""A float32 division that rounds as a CPU's does, built from operations that a TPU rounds correctly.

A TPU multiplies by an approximate reciprocal, so 21 / 7 may come out above 3. Its additions and multiplications are
correctly rounded, which is enough to compute that error and remove it.
"""

from typing import Any

SPLIT = 2.0**12
"""The factor that splits a float32's 24 bits in two, so that multiplying the halves is exact."""


def corrected_quotient(numerator: Any, divisor: Any, reciprocal: Any, split: Any) -> Any:
    """Divide tensors or a kernel's arrays, given the device's own `reciprocal` of the divisor and `SPLIT`.

    The result is correctly rounded where the divisor is a whole number of up to a few hundred. Otherwise fewer than
    one quotient in a thousand is off in its last bit.
    """

    def leading_bits(value: Any) -> Any:
        shifted = value * split
        return (value + shifted) - shifted

    estimate, leading = leading_bits(numerator * reciprocal), leading_bits(divisor)
    residual = (numerator - estimate * leading) - estimate * (divisor - leading)
    return estimate + residual * reciprocal
