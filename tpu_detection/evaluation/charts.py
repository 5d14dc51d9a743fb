"""The geometry of the report's line charts. The template turns it into SVG."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_MAX_POINTS = 250


@dataclass(frozen=True)
class Axis:
    """From 0 to `end`."""

    title: str
    end: float
    ticks: list[tuple[float, str]]
    """The fraction of the way along, and the label."""


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[tuple[float, float]]]
    """By name, in fractions of the axes."""
    marker: float | None
    """Where a vertical line stands, as a fraction of the x axis."""
    marker_label: str = ""


def line_chart(
    title: str,
    x_title: str,
    series: Mapping[str, tuple[ArrayLike, ArrayLike]],
    *,
    y_title: str = "",
    x_end: float | None = None,
    y_end: float | None = None,
    marker: float | None = None,
    marker_label: str = "",
) -> Chart | None:
    """series: x and y by name. Points that are not finite are left out. None if that leaves nothing."""
    lines = {name: points for name, xy in series.items() if len(points := _thin(np.array(xy, float).T))}
    if not lines:
        return None
    x_most, y_most = np.concatenate(list(lines.values())).max(axis=0)
    x, y = _axis(x_title, x_end or x_most), _axis(y_title, y_end or y_most)
    scaled = {name: [(a / x.end, b / y.end) for a, b in points.tolist()] for name, points in lines.items()}
    return Chart(title, x, y, scaled, None if marker is None else marker / x.end, marker_label)


def _thin(points: np.ndarray) -> np.ndarray:
    """Average neighbours, so that a long run gives a legible line and a small page."""
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) <= _MAX_POINTS:
        return points
    return np.array([group.mean(axis=0) for group in np.array_split(points, _MAX_POINTS)])


def _axis(title: str, most: float) -> Axis:
    """At most six round steps."""
    most = most if most > 0 else 1
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 6 * power * factor >= most)
    steps = math.ceil(round(most / step, 6))
    return Axis(title, steps * step, [(i / steps, f"{i * step:,.7g}") for i in range(steps + 1)])
