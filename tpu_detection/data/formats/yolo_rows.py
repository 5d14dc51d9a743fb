"""One row of a YOLO label file: a box, a polygon, or a box and keypoints, perhaps with a track's id after it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tpu_detection.data.reading import parsing
from tpu_detection.data.reading.parsing import EXPORT_AGAIN
from tpu_detection.data.reading.problems import Fault, Problems
from tpu_detection.data.reading.raw_labels import DraftObject

TRACKED = Fault(
    "Rows end in a whole number, which was taken for a track's id and left out with any confidence",
    "If it is an angle, export the boxes' corners instead",
)


def fields_of(line: str) -> list[str]:
    """Commas separate the values only where nothing else does; otherwise they are decimal commas."""
    fields = [field.strip(",") for field in line.replace(";", " ").split()] or [""]
    return fields[0].split(",") if len(fields) == 1 else fields


def without_track(fields: Sequence[str], keypoint_shape: tuple[int, int] | None) -> Sequence[str]:
    """fields: those after the class. A tracker adds a whole number, and perhaps a confidence before it."""
    if len(fields) <= 4 or not fields[-1].isdecimal():
        return fields
    if keypoint_shape:
        count = 4 + keypoint_shape[0] * keypoint_shape[1]
        return fields[:count] if len(fields) - count in (1, 2) else fields
    values = parsing.numbers(list(fields), "the row")
    if _has_visibilities(values) or (np.abs(values[:-1] - 0.5) > 1).any():
        return fields
    return fields[:-1] if len(fields) % 2 else fields[:-2] if values[-1] > 1 else fields


def review_polygons(untracked: Sequence[tuple[Path, DraftObject]], has_tracks: bool, problems: Problems) -> None:
    """Rows with further columns read as polygons. Only all of them together show that they are none.

    untracked: the rows in which `without_track` found nothing, with their files.
    """
    rows = [(file, item) for file, item in untracked if isinstance(item.segmentation, list)]
    polygons = [item.segmentation[0] for _, item in rows]  # type: ignore[index]
    # A confidence and the track 1 look like a last point on the bottom edge.
    if polygons and all(len(each) >= 8 and each[-1] == 1 != each[-3] for each in polygons):
        if has_tracks:
            for (_, item), values in zip(rows, polygons, strict=True):
                item.segmentation = [values[:-2]]
            return
        fault = Fault("Every polygon ends in 1, which was read as a point", "If it is a track's id, remove that column")
        problems.warn(fault, rows[0][0])
    if not polygons or len(set(map(len, polygons))) > 1:
        return
    table = np.array(polygons)
    if table.shape[1] == 6 and np.isin(table[:, 5], (0, 1)).all() and (has_tracks or len(table) > 1):
        problems.warn(TRACKED, rows[0][0])
        for (_, item), values in zip(rows, table, strict=True):
            item.segmentation = None
            set_geometry(item, values[:4], None)
    elif table.shape[1] >= 8 and _are_landmarks(table):
        remedy = f"Add kpt_shape: [{table.shape[1] // 2 - 2}, 2] to data.yaml"
        problems.error(Fault("The rows hold a box and keypoints, and no polygon", remedy), rows[0][0])


def _are_landmarks(table: np.ndarray) -> bool:
    """The further points lie in the first four numbers' box, and its size, taken for a corner, lies far from them."""
    centres, sizes, points = table[:, None, :2], table[:, None, 2:4], table[:, 4:].reshape(len(table), -1, 2)
    points = np.where((points > 0).any(2, keepdims=True), points, centres)
    are_inside = (np.abs(points - centres) <= 0.6 * sizes).all((1, 2))
    reach = np.linalg.norm(np.ptp(np.hstack([points, centres]), axis=1), axis=1)
    is_stray = np.linalg.norm(sizes - centres, axis=2)[:, 0] > 1.5 * reach
    return bool(are_inside.mean() > 0.8 and is_stray.mean() > 0.5)


def _has_visibilities(values: np.ndarray) -> bool:
    return len(values) > 4 and (len(values) - 4) % 3 == 0 and set(values[6::3]) <= {0, 1, 2} and 2 in values[6::3]


def set_geometry(item: DraftObject, values: np.ndarray, keypoint_shape: tuple[int, int] | None) -> None:
    columns = f"{len(values) + 1} values"
    if keypoint_shape and len(values) != 4:
        count, width = keypoint_shape
        if len(values) != 4 + count * width:
            raise Fault("A row does not fit kpt_shape", EXPORT_AGAIN, f"{columns}, not {5 + count * width}")
        values, points = values[:4], values[4:].reshape(count, width)
        item.keypoints = points if width == 3 else np.column_stack([points, 2 * (points > 0).any(axis=1)])
        _check_fractions(item.keypoints[item.keypoints[:, 2] > 0, :2])
    elif _has_visibilities(values):
        raise Fault("A row holds keypoints", f"Add kpt_shape: [{(len(values) - 4) // 3}, 3] to data.yaml", columns)
    elif len(values) % 2 or not len(values):
        remedy = (
            "Write `class cx cy w h` or `class x1 y1 x2 y2 ...`, without a confidence or angle; pose needs kpt_shape"
        )
        raise Fault("A row is neither a box nor a polygon", remedy, columns)
    elif len(values) > 4 and -1 in values[4:]:
        raise Fault("A row holds keypoints", f"Add kpt_shape: [{(len(values) - 4) // 2}, 2] to data.yaml", columns)
    _check_fractions(values)
    if len(values) == 4:
        x, y, box_width, box_height = values.tolist()
        item.box = (x - box_width / 2, y - box_height / 2, x + box_width / 2, y + box_height / 2)
    else:
        item.segmentation = [values]


def _check_fractions(values: np.ndarray) -> None:
    if (np.abs(values - 0.5) > 1).any():
        remedy = "Divide x by the image's width and y by its height"
        raise Fault("Coordinates are not fractions from 0 to 1", remedy, f"one is {np.abs(values).max():g}")
