"""Anchors, computed from their index so that no table of them is built or gathered from.

Within a level they are numbered by shape, then row, then column, which is the order of the RPN head's output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.models.detection.anchor_utils import AnchorGenerator

from tpu_detection.backend import constant
from tpu_detection.backend.host_tables import made_on_host
from tpu_detection.core.canvas import Size
from tpu_detection.errors import InputError
from tpu_detection.ops.boxes import Corners
from tpu_detection.ops.division import floor_divide
from tpu_detection.ops.select import pick, positions


@dataclass(frozen=True)
class AnchorGrid:
    """The anchors of one feature map."""

    shapes: Tensor
    """[A, 4]: the anchors of the cell at the origin."""
    height: int
    width: int
    stride: Size

    @property
    def total(self) -> int:
        return len(self.shapes) * self.height * self.width

    def corners(self) -> Corners:
        """Return every anchor, as corners that broadcast to [1, 1, A, H, W]."""
        x1, y1, x2, y2 = self.shapes[None, None, :, None, None].unbind(-1)
        y = positions(self.height, x1)[:, None] * self.stride[0]
        x = positions(self.width, x1) * self.stride[1]
        return x1 + x, y1 + y, x2 + x, y2 + y

    def table(self) -> Tensor:
        """Return every anchor, as [H * W * A, 4], in the order of a one-stage head's output."""
        corners = torch.broadcast_tensors(*(each[0, 0].permute(1, 2, 0) for each in self.corners()))
        return torch.stack(corners, -1).flatten(0, 2)

    def locate(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the shape, row and column of the anchors at `index`."""
        line = floor_divide(index, self.width)
        shape = floor_divide(line, self.height)
        return shape, line - shape * self.height, index - line * self.width

    def boxes(self, index: Tensor) -> Tensor:
        """Return the anchors at index [B, R], as [B, R, 4]."""
        shape, row, column = self.locate(index)
        x, y = column * self.stride[1], row * self.stride[0]
        return pick(self.shapes.T, shape[..., None]) + torch.stack([x, y, x, y], -1)


def anchor_grids(generator: AnchorGenerator, maps: Sequence[Tensor], canvas: Size) -> list[AnchorGrid]:
    if len(generator.cell_anchors) != len(maps):
        raise InputError(
            f"The anchor_generator has sizes for {len(generator.cell_anchors)} feature maps, but the backbone "
            f"returns {len(maps)}. Give AnchorGenerator one tuple of sizes and one of aspect ratios for each map."
        )
    grids: list[AnchorGrid] = []
    for shapes, feature in zip(generator.cell_anchors, maps, strict=True):
        height, width = feature.shape[2:]
        stride = (canvas[0] // height, canvas[1] // width)
        # The sizes and ratios are passed so that torch.compile notices another generator.
        settings = tuple(generator.sizes[len(grids)]), tuple(generator.aspect_ratios[len(grids)])
        grids.append(AnchorGrid(made_on_host(feature.device, _as_floats, shapes, settings), height, width, stride))
    return grids


def _as_floats(shapes: Tensor, _: object) -> Tensor:
    return shapes.float()


def on_own_level(grids: Sequence[AnchorGrid], index: Tensor, lookup: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Return `lookup(level, index within it)` for each anchor, as [B, R, V]. `index` [B, R] spans all levels."""
    found, start = lookup(0, index.clamp(max=grids[0].total - 1)), 0
    for level in range(1, len(grids)):
        start += grids[level - 1].total
        values = lookup(level, (index - start).clamp(0, grids[level].total - 1))
        found = torch.where((index >= constant(start, index))[..., None], values, found)
    return found
