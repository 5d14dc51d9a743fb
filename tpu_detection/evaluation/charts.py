"""The geometry of the report's line charts. The template turns it into SVG."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

_MAX_POINTS = 250


@dataclass(frozen=True)
class Axis:
    title: str
    start: float
    """The axis starts at 0, unless a value lies below that."""
    end: float
    ticks: list[tuple[float, str]]
    """Each tick's position as a fraction of the axis, and its label."""

    def fraction(self, value: float) -> float:
        return (value - self.start) / (self.end - self.start)


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[tuple[float, float]]]
    """Each line's points by its name, in fractions of the axes."""
    marker: float | None
    """Where a vertical line stands, as a fraction of the x axis."""
    marker_label: str = ""


def line_chart(
    title: str,
    x_title: str,
    series: Mapping[str, Iterable[tuple[float, float]]],
    *,
    y_title: str = "",
    x_end: float | None = None,
    y_end: float | None = None,
    marker: float | None = None,
    marker_label: str = "",
) -> Chart | None:
    """Lay out a line for each named series of (x, y) points. Return None if no point is finite."""
    lines = {name: points for name, xy in series.items() if len(points := _thin(np.array([*xy], float).reshape(-1, 2)))}
    if not lines:
        return None
    every = np.concatenate(list(lines.values()))
    (x_most, y_most), y_least = every.max(axis=0), every[:, 1].min()
    x, y = _axis(x_title, 0, x_end or x_most), _axis(y_title, min(y_least, 0), y_end or y_most)
    scaled = {name: [(x.fraction(a), y.fraction(b)) for a, b in points.tolist()] for name, points in lines.items()}
    return Chart(title, x, y, scaled, None if marker is None else x.fraction(marker), marker_label)


def _thin(points: np.ndarray) -> np.ndarray:
    """Average neighbours, so that a long run gives a legible line and a small page."""
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) <= _MAX_POINTS:
        return points
    return np.array([group.mean(axis=0) for group in np.array_split(points, _MAX_POINTS)])


def _axis(title: str, least: float, most: float) -> Axis:
    """Return an axis with about six round ticks, one of which is at 0."""
    most = most if most > 0 else 0 if least else 1
    power = 10.0 ** math.floor(math.log10((most - least) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 6 * power * factor >= most - least)
    first, last = math.floor(round(least / step, 6)), math.ceil(round(most / step, 6))
    ticks = [((i - first) / (last - first), f"{i * step:,.7g}") for i in range(first, last + 1)]
    return Axis(title, first * step, last * step, ticks)
