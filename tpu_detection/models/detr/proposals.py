"""The box that each cell of a feature map starts from, in the models whose encoder proposes the queries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tpu_detection.backend.host_tables import made_on_host
from tpu_detection.core.canvas import Size

_FINEST_SIDE, _MARGIN = 0.05, 0.01
_OFF_THE_EDGE = 1e4
"""The box logit of a cell at the image's edge. Its sigmoid is 1."""


def cell_boxes(sizes: Sequence[Size], device: torch.device, *, as_logits: bool = False) -> tuple[Tensor, Tensor]:
    """Return boxes [cells, 4], and whether each is clear of the edge, [cells, 1]. The host divides exactly."""
    table = made_on_host(device, _table, as_logits, *sizes)
    return table[:, :4], table[:, 4:].bool()


def _table(as_logits: bool, *sizes: Size) -> Tensor:
    levels = []
    for level, size in enumerate(sizes):
        y, x = torch.meshgrid(*((torch.arange(side) + 0.5) / side for side in size), indexing="ij")
        side = torch.full_like(x, _FINEST_SIDE * 2**level)
        levels.append(torch.stack([x, y, side, side], 2).flatten(0, 1))
    boxes = torch.cat(levels)
    is_clear = ((boxes > _MARGIN) & (boxes < 1 - _MARGIN)).all(1, keepdim=True)
    boxes = torch.where(is_clear, (boxes / (1 - boxes)).log(), _OFF_THE_EDGE) if as_logits else boxes * is_clear
    return torch.cat([boxes, is_clear.float()], 1)
