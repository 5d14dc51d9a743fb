"""Find places for captions that hide neither small objects nor one another."""

from collections.abc import Sequence

import numpy as np

from tpu_detection.core.records import Box

_SMALL = 12
"""An object is small if its area is under this many of the caption's."""
_RINGS = 4


class Placer:
    def __init__(self, width: int, height: int, objects: Sequence[Box]) -> None:
        self._extent = np.array([width, height])
        self._objects = np.array(objects, float).reshape(-1, 4)
        self._areas = (self._objects[:, 2:] - self._objects[:, :2]).prod(1)
        self._captions = np.zeros((0, 4))

    def beside(self, box: Box, width: float, height: float) -> tuple[float, float] | None:
        """The corner of a free place, as near to the box as can be. None if there is none."""
        x1, y1, x2, y2 = box
        corners = []
        for gap in (ring * height for ring in range(_RINGS)):
            above, below = y1 - height - gap, y2 + gap
            corners += [(x1, above), (x1, below), (x2 - width, above), (x2 - width, below), (x1, y1)]
            corners += [(x2 + gap, y1), (x1 - width - gap, y1)]
        places, hidden = self._costs(corners, width, height)
        return None if hidden.all() else self._take(places[np.argmin(hidden > 0)])

    def at_an_edge(self, width: float, height: float) -> tuple[float, float]:
        """The corner of the place along the picture's edges that hides least."""
        right, bottom = (self._extent - (width, height)).tolist()
        rows = np.arange(bottom, -height, -height).tolist()
        places, hidden = self._costs([(x, y) for y in rows or [0] for x in (0, right)], width, height)
        return self._take(places[np.argmin(hidden)])

    def _costs(
        self, corners: Sequence[tuple[float, float]], width: float, height: float
    ) -> tuple[np.ndarray, np.ndarray]:
        starts = np.maximum(np.minimum(corners, self._extent - (width, height)), 0)
        places = np.hstack([starts, starts + np.array([width, height])])
        others = np.vstack([self._captions, self._objects[self._areas < _SMALL * width * height]])
        sides = np.minimum(places[:, None, 2:], others[:, 2:]) - np.maximum(places[:, None, :2], others[:, :2])
        return places, (sides - 1e-6).clip(0).prod(2).sum(1)

    def _take(self, place: np.ndarray) -> tuple[float, float]:
        self._captions = np.vstack([self._captions, place])
        return float(place[0]), float(place[1])
