"""The box that each cell of a feature map starts from, in the models whose encoder proposes the queries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tpu_detection.core.canvas import Size

_FINEST_SIDE, _MARGIN = 0.05, 0.01


def cell_boxes(sizes: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """Boxes [cells, 4], and whether each is clear of the edge, [cells, 1]. On the host, which divides exactly."""
    levels = []
    for level, size in enumerate(sizes):
        y, x = torch.meshgrid(*((torch.arange(side) + 0.5) / side for side in size), indexing="ij")
        side = torch.full_like(x, _FINEST_SIDE * 2**level)
        levels.append(torch.stack([x, y, side, side], 2).flatten(0, 1))
    boxes = torch.cat(levels)
    return boxes, ((boxes > _MARGIN) & (boxes < 1 - _MARGIN)).all(1, keepdim=True)
