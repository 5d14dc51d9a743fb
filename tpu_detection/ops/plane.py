"""Feature maps laid out side by side on one channels-last plane.

A RoI is then pooled once rather than once per level, and every reader adds its gradient to the same buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend import computed_once
from tpu_detection.ops.select import pick, take


class Place(NamedTuple):
    """Where a map lies on the plane, in cells."""

    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True)
class Plane:
    cells: Tensor
    """[B, H * W, C]. Flat, so that XLA scatters a gather's gradient straight into the other readers'."""
    width: int
    places: tuple[Place, ...]
    transposed: bool
    """True if the maps are transposed. Portrait maps are, so that the plane's rows are always its long side."""

    @property
    def values(self) -> Tensor:
        """Return the cells as [B, H, W, C]."""
        return self.cells.unflatten(1, (-1, self.width))

    def at(self, y: Tensor, x: Tensor) -> Tensor:
        """Return the cells [B, N, C] at rows `y` and columns `x`, both [B, N]."""
        return take(self.cells, y * self.width + x)

    def places_of(self, level: Tensor) -> list[Tensor]:
        """Return the top, left, height and width of the map that each of `level` names, as int32."""
        return [pick(field, level) for field in level.new_tensor(self.places).unbind(1)]


def pack(maps: Sequence[Tensor]) -> Plane:
    """Lay out the maps, [B, C, H, W] each, on one plane."""
    transposed = maps[0].shape[2] > maps[0].shape[3]
    values, places = _pack_rightwards([each.permute((0, 3, 2, 1) if transposed else (0, 2, 3, 1)) for each in maps])
    # Otherwise XLA makes and transposes a copy for each reader.
    return Plane(computed_once(values.flatten(1, 2)), values.shape[2], places, transposed)


def _pack_rightwards(maps: Sequence[Tensor]) -> tuple[Tensor, tuple[Place, ...]]:
    """Place the maps in columns from the left. They share a column while they fit, as an FPN's upper levels do."""
    plane_height = max(each.shape[1] for each in maps)
    columns: list[list[Tensor]] = []
    places: list[Place] = []
    left, right, top = 0, 0, plane_height
    for each in maps:
        height, width = each.shape[1:3]
        if top + height > plane_height:
            columns.append([])
            left, top = right, 0
        columns[-1].append(each)
        places.append(Place(top, left, height, width))
        right, top = max(right, left + width), top + height

    def stacked(column: list[Tensor]) -> Tensor:
        width = max(each.shape[2] for each in column)
        return _padded(torch.cat([_padded(each, each.shape[1], width) for each in column], 1), plane_height, width)

    return torch.cat([stacked(column) for column in columns], 2), tuple(places)


def _padded(values: Tensor, height: int, width: int) -> Tensor:
    if values.shape[1:3] == (height, width):
        return values
    return F.pad(values, (0, 0, 0, width - values.shape[2], 0, height - values.shape[1]))
