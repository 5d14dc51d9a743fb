"""The first convolution, on blocks of pixels. A TPU pads channels to 128, so three waste nearly all its work."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import computed_once, is_static_bf16
from tpu_detection.ops.select import positions


def is_stem(images: Tensor, weight: Tensor, settings: Sequence[Any]) -> bool:
    """True if a convolution halves a few channels in bf16. settings: its stride, padding, dilation and groups."""
    half = weight.shape[2] // 2
    is_narrow = weight.shape[1] <= 4 and weight.shape[2:] == (2 * half + 1,) * 2
    halves = tuple(settings) == ((2, 2), (half, half), (1, 1), 1) and [side % 2 for side in images.shape[2:]] == [0, 0]
    return is_narrow and halves and is_static_bf16(images.device)


def convolve_blocks(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run the convolution on 2x2 blocks of pixels."""
    half = weight.shape[2] // 2
    odd, before = half % 2, (half + 1) // 2
    weight = _blocks_of_weight(F.pad(weight, (odd, 1 - odd) * 2), 2)
    return F.conv2d(F.pad(_blocks(images, 2), (before, half - before) * 2), weight, bias)


def can_pool(images: Tensor, weight: Tensor) -> bool:
    return weight.shape[2] == 7 and images.shape[2] % 4 == images.shape[3] % 4 == 0


def convolve_and_pool(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run a ResNet's 7x7 convolution, ReLU and 3x3 max pool on 4x4 blocks of pixels.

    A block holds 2x2 outputs of the convolution. They are made as channels, so its large map never exists.
    """
    shifted = [F.pad(weight, (1 + x, 4 - x, 1 + y, 4 - y)) for y in (0, 2) for x in (0, 2)]
    biases = None if bias is None else bias.repeat(4)
    corners = F.conv2d(_blocks(images, 4), _blocks_of_weight(torch.cat(shifted), 4), biases, padding=1)
    upper_left, upper_right, lower_left, lower_right = computed_once(corners).chunk(4, 1)

    def neighbour(values: Tensor, down: int, across: int) -> Tensor:
        """Shift the values. Padding with 0 does no harm before a ReLU."""
        return F.pad(values, (across, -across, down, -down))

    window = [upper_left, upper_right, lower_left, lower_right, neighbour(lower_right, 1, 1)]
    window += [neighbour(lower_left, 1, 0), neighbour(lower_right, 1, 0)]
    window += [neighbour(upper_right, 0, 1), neighbour(lower_right, 0, 1)]
    return computed_once(functools.reduce(torch.maximum, window).relu())


def _blocks(images: Tensor, side: int) -> Tensor:
    """Move blocks of pixels into channels. A one-hot matmul separates columns exactly, faster than a transpose."""
    column = positions(images.shape[3], images)
    separate = (column[:, None, None] == column.view(-1, side)).bfloat16()
    return torch.einsum("bcyix,xvj->bcijyv", images.bfloat16().unflatten(2, (-1, side)), separate).flatten(1, 3)


def _blocks_of_weight(weight: Tensor, side: int) -> Tensor:
    return weight.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
