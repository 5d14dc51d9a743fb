"""The geometry of the report's line charts. The template turns it into SVG."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_MAX_POINTS = 250
NOT_LOSSES = frozenset(["step", "lr", "loss", "gradient_norm", "images_per_second", "waiting_share", "time"])
"""The keys that the trainer itself gives a row of the log. A model may call its losses anything else."""


@dataclass(frozen=True)
class Axis:
    title: str
    start: float
    """0, unless a value lies below that."""
    end: float
    ticks: list[tuple[float, str]]
    """The fraction of the way along, and the label."""

    def fraction(self, value: float) -> float:
        return (value - self.start) / (self.end - self.start)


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
    every = np.concatenate(list(lines.values()))
    (x_most, y_most), y_least = every.max(axis=0), every[:, 1].min()
    x, y = _axis(x_title, 0, x_end or x_most), _axis(y_title, min(y_least, 0), y_end or y_most)
    scaled = {name: [(x.fraction(a), y.fraction(b)) for a, b in points.tolist()] for name, points in lines.items()}
    return Chart(title, x, y, scaled, None if marker is None else x.fraction(marker), marker_label)


def loss_lines(history: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """The key in the log of the total and of each loss, by its name in the legend."""
    keys = dict.fromkeys(key for row in history if "loss" in row for key in row if key not in NOT_LOSSES)
    lines = {"total": "loss"}
    for key in keys:
        name = key.removeprefix("loss_")
        lines[f"{key} (part)" if key in lines else key if name in lines or name in keys else name] = key
    return lines


def _thin(points: np.ndarray) -> np.ndarray:
    """Average neighbours, so that a long run gives a legible line and a small page."""
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) <= _MAX_POINTS:
        return points
    return np.array([group.mean(axis=0) for group in np.array_split(points, _MAX_POINTS)])


def _axis(title: str, least: float, most: float) -> Axis:
    """About six round steps, one of which is at 0."""
    most = most if most > 0 else 0 if least else 1
    power = 10.0 ** math.floor(math.log10((most - least) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 6 * power * factor >= most - least)
    first, last = math.floor(round(least / step, 6)), math.ceil(round(most / step, 6))
    ticks = [((i - first) / (last - first), f"{i * step:,.7g}") for i in range(first, last + 1)]
    return Axis(title, first * step, last * step, ticks)
