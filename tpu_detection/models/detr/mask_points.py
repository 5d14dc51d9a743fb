"""Compare predicted masks with the objects' on sampled points, without computing any mask whole.

A mask's logits are the product of a query and a feature map, so sampling the map samples every mask. The points form
a lattice with a random shift: each is uniform over the canvas, and two small matmuls read them all. A TPU would have
to gather independent points one by one.

L is the number of layers, each with its own feature map and points, and P the number of points.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import constant, without_autocast
from tpu_detection.core.canvas import Size
from tpu_detection.core.structures import INSIDE, Instances
from tpu_detection.models.detr.sets import cross_entropy, total
from tpu_detection.ops.boxes import fill_padding
from tpu_detection.ops.division import divide
from tpu_detection.ops.select import positions
from tpu_detection.ops.top_mask import top_mask


class Lattice(NamedTuple):
    """The first `points` crossings of some rows and columns, which are fractions of the canvas, [B, L, n] each."""

    rows: Tensor
    columns: Tensor
    points: int

    @staticmethod
    def of(points: int, shifts: Tensor) -> "Lattice":
        """Spread that many points evenly, and shift them round the canvas. shifts: [B, L, 2] of x and y in [0, 1)."""

        def lines(count: int, shift: Tensor) -> Tensor:
            places = positions(count, shift).float() * (1 / count) + shift[..., None]
            return places - places.floor()

        across = math.ceil(math.sqrt(points))
        return Lattice(lines(math.ceil(points / across), shifts[..., 1]), lines(across, shifts[..., 0]), points)

    def features(self, maps: Tensor) -> Tensor:
        """Sample maps [B, L, h, w, C] bilinearly, and return [B, L, P, C]. The outer cells reach to the edge."""
        height, width = maps.shape[2:4]
        rows, columns = _bilinear(self.rows * height, height), _bilinear(self.columns * width, width)
        lines = (rows.to(maps.dtype) @ maps.flatten(3)).unflatten(3, (width, -1))
        return (columns.to(maps.dtype)[:, :, None] @ lines).flatten(2, 3)[:, :, : self.points]

    def labels(self, targets: Instances, canvas: Size) -> Tensor:
        """Return [B, L, G, P]: 1 where a point's pixel belongs to the object, and otherwise 0."""
        masks, windows = targets.masks, targets.mask_windows
        assert masks is not None
        windows = None if windows is None else fill_padding(windows, targets.valid)[:, :, None, None]

        def weights(fractions: Tensor, length: int, cells: int, axis: int) -> Tensor:
            centres = (fractions[:, None] * length).floor() + 0.5
            if windows is None:
                return _bilinear(centres, cells)
            start, stop = windows[..., axis], windows[..., axis + 2]
            spread = _bilinear((centres - start) * divide(constant(cells, start), stop - start), cells)
            return torch.where(((centres > start) & (centres < stop))[..., None], spread, constant(0, spread))

        rows = weights(self.rows, canvas[0], masks.shape[2], axis=1)
        columns = weights(self.columns, canvas[1], masks.shape[3], axis=0)
        with without_autocast(masks.device):
            coverage = (rows.flatten(2, 3) @ masks.float()).unflatten(2, rows.shape[2:4]) @ columns.mT
        return (coverage > constant(INSIDE / 2, coverage)).flatten(3)[..., : self.points].transpose(1, 2).float()


def pair_costs(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pair's cross-entropy and Dice loss, [B, L, G, N]. logits: [B, L, N, P]. labels: [B, L, G, P]."""
    chances, as_background = logits.sigmoid(), -F.logsigmoid(-logits).sum(3)[:, :, None]
    with without_autocast(logits.device):
        entropy, shared = (as_background - labels @ logits.mT) / logits.shape[3], labels @ chances.mT
    return entropy, _dice(shared, chances.sum(3)[:, :, None] + labels.sum(3, keepdim=True))


def least_certain(logits: Tensor, count: int) -> Tensor:
    """Mark the `count` logits along the last axis that lie nearest to 0."""
    doubts = -logits.detach().abs().flatten(0, -2)
    return top_mask(doubts, doubts.new_full((len(doubts),), count, dtype=torch.int32)).view(logits.shape)


def point_losses(logits: Tensor, labels: Tensor, chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each mask's cross-entropy and Dice loss on its `count` chosen points, which lie along the last axis."""
    chances = logits.sigmoid()
    entropy, shared, sizes = (
        total(each, chosen, (-1,))
        for each in (cross_entropy(logits, labels, 1 - labels), chances * labels, chances + labels)
    )
    return entropy / count, _dice(shared, sizes)


def _dice(shared: Tensor, sizes: Tensor) -> Tensor:
    return 1 - (2 * shared + 1) / (sizes + 1)


def _bilinear(places: Tensor, cells: int) -> Tensor:
    """Return weights [..., cells] for places along an axis, on which cell i spans i to i + 1."""
    apart = (places - 0.5).clamp(0, cells - 1)[..., None] - positions(cells, places).float()
    return (1 - apart.abs()).clamp(min=0)
