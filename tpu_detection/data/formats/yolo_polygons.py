"""Decide whether YOLO's long rows are polygons. A box with keypoints or a tracker's columns looks the same."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tpu_detection.data.formats.yolo_rows import IF_TRACKED
from tpu_detection.data.reading.problems import Fault, Problems
from tpu_detection.data.reading.raw_labels import DraftObject

_NEARLY_ALL = 0.9
"""A few damaged rows must not decide for the set."""
_ROUNDING = 1e-4
_IF_POLYGONS = "If they are polygons, pass --yolo-rows"


class LongRow(NamedTuple):
    """A row that was read as a polygon."""

    file: Path
    item: DraftObject
    values: np.ndarray
    ends_whole: bool


def check_polygons(rows: Sequence[LongRow], is_tracked: bool, problems: Problems) -> None:
    """Refuse the rows unless they can only be polygons. `is_tracked` says that a tracker's columns were removed."""
    if not rows:
        return
    [(length, count)] = Counter(len(row.values) for row in rows).most_common(1)
    alike = [row for row in rows if len(row.values) == length]
    table, first = np.array([row.values for row in alike]), alike[0]
    if count >= _NEARLY_ALL * len(rows) and _are_outlines(table).mean() >= _NEARLY_ALL:
        return
    if not is_tracked and all(row.ends_whole for row in rows):
        cause = "Rows end in a whole number, which could be a polygon's last point or a track's id"
        remedy = f"{IF_TRACKED}. {_IF_POLYGONS} polygons. For keypoints, give kpt_shape in data.yaml"
        problems.error(Fault(cause, remedy), first.file, first.item.record)
    # Each object has as many keypoints as the next, and a box that lies on its image.
    elif count >= _NEARLY_ALL * len(rows) and _begin_with_box(table).mean() > 2 / 3:
        shapes = " or ".join(f"[{(length - 4) // each}, {each}]" for each in (2, 3) if (length - 4) % each == 0)
        flag = "tracked-polygons" if is_tracked else "polygons"
        remedy = f"For keypoints, add kpt_shape: {shapes} to data.yaml. {_IF_POLYGONS} {flag}"
        fault = Fault("The rows could be polygons, or boxes with keypoints", remedy, f"{length + 1} values")
        problems.error(fault, first.file, first.item.record)


def _begin_with_box(table: np.ndarray) -> np.ndarray:
    centres, sizes = table[:, :2], table[:, 2:4]
    return ((sizes > 0) & (np.abs(centres - 0.5) + sizes / 2 < 0.6)).all(axis=1)


def _are_outlines(table: np.ndarray) -> np.ndarray:
    """Mark rotated boxes and convex rings of five or more corners, which a box with keypoints does not form."""
    points = table.reshape(len(table), -1, 2)
    if (points[:, 0] == points[:, -1]).all():  # Roboflow closes its rings.
        points = points[:, :-1]
    if points.shape[1] < 4:
        return np.zeros(len(table), bool)
    edges = np.roll(points, -1, axis=1) - points
    if points.shape[1] == 4:
        return (np.abs(edges[:, 0] + edges[:, 2]) < _ROUNDING).all(axis=1)
    headings = np.arctan2(edges[..., 1], edges[..., 0])
    turns = (np.roll(headings, -1, axis=1) - headings + np.pi) % (2 * np.pi) - np.pi
    return np.abs(turns).sum(axis=1) < 2 * np.pi + 0.01
