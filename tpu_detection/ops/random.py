"""Random numbers that cost a chip only its own rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import constant, is_static
from tpu_detection.backend.peers import own_rows, process_count
from tpu_detection.ops.select import positions

_BITS = 23
"""The number of bits in a float32's mantissa."""
# Any odd numbers with well-mixed bits serve. These are the leading bits of the roots of 2 and 3.
_MULTIPLIERS = (0x6A09E667, 0x5DB3D743)


def uniform(rows: int, count: int, device: torch.device) -> Tensor:
    """Return random numbers [rows, count] in [0, 1) on `device`, where `rows` is the number of images in the batch.

    Use it in place of `torch.rand`. A row gets the same numbers however many chips share the batch, and
    `torch.manual_seed` seeds it. XLA cannot shard its generator, so every chip would draw the numbers of the whole
    slice. On a TPU each row therefore draws two seeds, and hashes them with its positions.
    """
    drawn = own_rows(torch.rand(rows * process_count(), 2 if is_static(device) else count, device=device))
    if not is_static(device):
        return drawn
    seeds = (drawn * 2**_BITS).int()
    bits = _scrambled(_scrambled(positions(count, seeds) + seeds[:, :1]) + seeds[:, 1:])
    return _top_bits(bits, _BITS).float() * 2.0**-_BITS


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Do what `F.dropout` does, with `uniform`'s numbers."""
    if not training or not 0 < p < 1 or input.dim() < 2:
        return F.dropout(input, p, training, inplace)
    drawn = uniform(len(input), input[0].numel(), input.device).view(input.shape)
    output = torch.where(drawn >= constant(p, drawn), input * (1 / (1 - p)), constant(0, input))
    return input.copy_(output) if inplace else output


def fill_by_chance(input: Tensor, p: float | Tensor = 0.5, **options: Any) -> Tensor:
    """Do what `Tensor.bernoulli_` does for stochastic depth, with `uniform`'s numbers."""
    if options or isinstance(p, Tensor) or input.dim() < 2:
        return input.bernoulli_(p, **options)
    drawn = uniform(len(input), input[0].numel(), input.device).view(input.shape)
    return input.copy_(drawn < constant(p, drawn))


def _scrambled(bits: Tensor) -> Tensor:
    for multiplier in _MULTIPLIERS:
        bits = (bits ^ _top_bits(bits, 16)) * constant(multiplier, bits)
    return bits


def _top_bits(bits: Tensor, count: int) -> Tensor:
    return torch.bitwise_right_shift(bits, constant(32 - count, bits)) & constant(2**count - 1, bits)
