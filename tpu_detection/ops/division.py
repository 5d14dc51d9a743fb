"""Division whose result is the same on a TPU. Use it wherever an index, a count or a decision rests on a quotient."""

import torch
from torch import Tensor

from tpu_detection.backend import constant, is_static
from tpu_detection.backend.kernels.quotient import SPLIT, corrected_quotient


def divide(numerator: Tensor, divisor: Tensor) -> Tensor:
    """Return `numerator / divisor`, rounded on a TPU as it is on a CPU.

    A TPU multiplies by an approximate reciprocal, so 82 / 41 can fall just short of 2. Both arguments are tensors that
    broadcast together. Only float32 is corrected, and on a TPU or XLA a divisor of 0 then gives NaN, not infinity.
    """
    if not is_static(numerator.device) or numerator.dtype != torch.float32:
        return numerator / divisor
    return corrected_quotient(numerator, divisor, divisor.reciprocal(), SPLIT)


def floor_divide(numerator: Tensor, divisor: int) -> Tensor:
    """Return `numerator // divisor` exactly. A TPU's own `//` divides in floats, and can be off by one.

    `numerator` is a tensor of whole numbers, whose type the result keeps, and `divisor` is a positive Python integer.
    The quotient must be below 2**22.
    """
    # In an export with a symbolic divisor, the product with its reciprocal would crash ONNX Runtime 1.20's optimiser.
    quotient = numerator.float() / divisor if isinstance(divisor, torch.SymInt) else numerator.float() * (1 / divisor)
    estimate = quotient.floor().to(numerator.dtype)
    remainder = numerator - estimate * constant(divisor, estimate)
    too_low, too_high = remainder >= constant(divisor, remainder), remainder < constant(0, remainder)
    return estimate + too_low.to(estimate.dtype) - too_high.to(estimate.dtype)
