"""The factor by which a model resizes an image, which decides how large it sees the objects."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tpu_detection.core.canvas import Size
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.tiling import LEAST_TILE


class Scale(NamedTuple):
    """The 5th, 50th and 95th percentiles of the resize factor over a run's training images or tiles."""

    least: float
    usual: float
    greatest: float

    @classmethod
    def of(cls, sizes: Iterable[Size], inputs: InputSpec) -> "Scale":
        factors = [resize_factor(size, inputs) for size in sizes]
        return cls(*(float(f"{each:.4g}") for each in np.percentile(factors, [5, 50, 95])))


def resize_factor(size: Size, inputs: InputSpec) -> float:
    return math.sqrt(math.prod(inputs.resized(size)) / math.prod(size))


def tile_for(factor: float, inputs: InputSpec) -> int:
    """Return the side of the tile that the model resizes by that factor."""
    return max(round(resize_factor((1, 1), inputs) / factor), LEAST_TILE)
