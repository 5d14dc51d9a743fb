"""RoIAlign's bilinear sampling along one axis, as dense weights or as taps.

Sampling is separable: an output cell is the sum over feature cells of row weight x column weight x value.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.ops.division import divide, floor_divide

# Adaptive samples lie more than half a cell apart, so at most four reach a cell. One more allows for rounding.
_SAMPLES_NEAR_A_CELL = 5


class Bins(NamedTuple):
    """Equal bins over an interval of each RoI. The tensors broadcast to the RoIs' shape, written [...]."""

    start: Tensor
    length: Tensor
    size: Tensor
    """The feature map's extent. A sample outside [-1, size] counts as zero."""
    bins: int
    samples: int
    """The samples per bin. 0 or less means ceil(length / bins), which differs from RoI to RoI."""

    def weights(self, cells: Tensor) -> Tensor:
        """Return how much each of cells [..., L] adds to each bin, as [..., bins, L]."""
        cells = cells[..., None, :]
        width = self._bin_width()
        if self.samples > 0:
            count = constant(self.samples, width)
            numbers = [constant(number, width) for number in range(self.samples)]
        else:
            count = floor_divide(self.length.ceil() + (self.bins - 1), self.bins)[..., None, None]
            samples_per_cell = divide(count.clamp(min=1), width.clamp(min=0.5))
            first = ((cells - 1 - self._bin_starts()) * samples_per_cell - 0.5).floor()
            first = torch.minimum(first, count - _SAMPLES_NEAR_A_CELL).clamp(min=0)
            numbers = [first + step for step in range(_SAMPLES_NEAR_A_CELL)]

        def weight(number: Tensor) -> Tensor:
            position, share = self._sample(number, count)
            return (1 - (position - cells).abs()).clamp(min=0) * share

        return sum(map(weight, numbers[1:]), weight(numbers[0]))

    def taps(self) -> tuple[Tensor, Tensor]:
        """Return the cells that each bin reads and their weights, [..., bins, 2 * samples]. Needs samples > 0."""
        numbers = torch.arange(self.samples, dtype=self.start.dtype, device=self.start.device)
        position, share = self._sample(numbers, constant(self.samples, numbers))
        low = position.floor()
        fraction = position - low
        cells = torch.cat([low, position.ceil()], -1).int()
        return cells, torch.cat([(1 - fraction) * share, fraction * share], -1)

    def _bin_width(self) -> Tensor:
        return divide(self.length, constant(self.bins, self.length))[..., None, None]

    def _bin_starts(self) -> Tensor:
        numbers = torch.arange(self.bins, dtype=self.start.dtype, device=self.start.device)
        return self.start[..., None, None] + _rounded(numbers[:, None] * self._bin_width())

    def _sample(self, number: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """Return where a bin's sample reads the map, and its share of the bin's mean."""
        size = self.size[..., None, None]
        divisor = count.clamp(min=1)
        position = self._bin_starts() + _rounded(divide(_rounded((number + 0.5) * self._bin_width()), divisor))
        counts = (number < count) & (position >= constant(-1, position)) & (position <= size)
        position = torch.where(counts, torch.minimum(position, size - 1).clamp(min=0), 0)
        return position, torch.where(counts, 1 / divisor, 0)


def box_bins(
    boxes: Tensor, height: Tensor, width: Tensor, output_size: tuple[int, int], samples: int, aligned: bool
) -> tuple[Bins, Bins]:
    """Return the row and column bins of boxes [..., 4], given in cells of a feature map of that height and width."""
    x1, y1, x2, y2 = (_rounded(boxes) - 0.5 if aligned else _rounded(boxes)).unbind(-1)

    def bins(start: Tensor, end: Tensor, size: Tensor, count: int) -> Bins:
        return Bins(start, end - start if aligned else (end - start).clamp(min=1), size, count, samples)

    return bins(y1, y2, height, output_size[0]), bins(x1, x2, width, output_size[1])


def _rounded(product: Tensor) -> Tensor:
    """Keep a product out of a fused multiply-add. At cell 300 one rounding moves a sample by 3e-5."""
    return product.clamp(min=torch.finfo(product.dtype).min)
