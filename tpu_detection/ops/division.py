"""Division whose result is the same on a TPU. Use it wherever an index, a count or a decision rests on a quotient."""

import torch
from torch import Tensor

from tpu_detection.backend import constant, is_static
from tpu_detection.backend.kernels.quotient import SPLIT, corrected_quotient


def divide(numerator: Tensor, divisor: Tensor) -> Tensor:
    """`numerator / divisor`. On XLA a divisor of 0 gives NaN, not infinity."""
    if not is_static(numerator.device) or numerator.dtype != torch.float32:
        return numerator / divisor
    return corrected_quotient(numerator, divisor, divisor.reciprocal(), SPLIT)


def floor_divide(numerator: Tensor, divisor: int) -> Tensor:
    """`numerator // divisor` for whole numbers, while that is below 2**22. torch_xla's own divides in floats."""
    estimate = (numerator.float() * (1 / divisor)).floor().to(numerator.dtype)
    remainder = numerator - estimate * constant(divisor, estimate)
    too_low, too_high = remainder >= constant(divisor, remainder), remainder < constant(0, remainder)
    return estimate + too_low.to(estimate.dtype) - too_high.to(estimate.dtype)
