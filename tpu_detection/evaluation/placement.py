"""Find places for captions that hide neither small objects nor one another."""

import math
from collections.abc import Sequence

import numpy as np

from tpu_detection.core.records import Box

_SMALL = 12
"""An object is small if its area is less than this many times the caption's."""
_RINGS = 4
_CELLS = 1000
"""The most grid cells along the longer side. Captions grow with the picture, so each covers a bounded number."""


class Placer:
    """Places captions on a grid of cells, so that trying a place costs the same however many objects there are."""

    def __init__(self, width: int, height: int, objects: Sequence[Box]) -> None:
        self._cell = math.ceil(max(width, height) / _CELLS)
        # The area of the smallest object on each cell. A caption counts as one without area.
        self._smallest = np.full((max(height // self._cell, 1), max(width // self._cell, 1)), np.inf, np.float32)
        for box in objects:
            x1, y1, x2, y2 = (max(edge, 0) for edge in self._cells_of(box))
            covered = self._smallest[y1:y2, x1:x2]
            np.minimum(covered, (box[2] - box[0]) * (box[3] - box[1]), out=covered)

    def beside(self, box: Box, width: float, height: float) -> tuple[float, float] | None:
        """Reserve a free place as near to the box as possible. Return its corner, or None if there is none."""
        (x1, y1, x2, y2), (_, _, across, down) = self._cells_of(box), self._cells_of((0, 0, width, height))
        for gap in (ring * down for ring in range(_RINGS)):
            above, below = y1 - down - gap, y2 + gap
            corners = [(x1, above), (x1, below), (x2 - across, above), (x2 - across, below), (x1, y1)]
            for x, y in [*corners, (x2 + gap, y1), (x1 - across - gap, y1)]:
                if self._smallest[place := self._inside(x, y, across, down)].min() >= _SMALL * width * height:
                    return self._take(place)
        return None

    def at_an_edge(self, width: float, height: float) -> tuple[float, float]:
        """Reserve the place along the picture's edges that hides least, and return its corner."""
        (rows, columns), (_, _, across, down) = self._smallest.shape, self._cells_of((0, 0, width, height))
        places = [self._inside(x, y, across, down) for y in range(rows - down, -down, -down) for x in (0, columns)]

        def hidden(place: tuple[slice, slice]) -> tuple[int, int]:
            return int((self._smallest[place] == 0).sum()), int((self._smallest[place] < _SMALL * width * height).sum())

        return self._take(min(places, key=hidden))

    def _cells_of(self, box: Box) -> tuple[int, int, int, int]:
        x1, y1, x2, y2 = (edge / self._cell for edge in box)
        return math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)

    def _inside(self, x: int, y: int, across: int, down: int) -> tuple[slice, slice]:
        rows, columns = self._smallest.shape
        x, y = max(min(x, columns - across), 0), max(min(y, rows - down), 0)
        return slice(y, y + down), slice(x, x + across)

    def _take(self, place: tuple[slice, slice]) -> tuple[float, float]:
        self._smallest[place] = 0
        return place[1].start * self._cell, place[0].start * self._cell
