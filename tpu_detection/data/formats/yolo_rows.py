"""One row of a YOLO label file: a box, a polygon, or a box and keypoints, perhaps with a tracker's columns after it."""

from collections.abc import Sequence

import numpy as np

from tpu_detection.data.reading.problems import Fault
from tpu_detection.data.reading.raw_labels import DraftObject

IF_TRACKED = "If it is a track's id, pass --yolo-rows tracked"


def fields_of(line: str) -> list[str]:
    """Split a row into values. Commas separate them only where nothing else does, and are otherwise decimal."""
    fields = [field.strip(",") for field in line.replace(";", " ").split()] or [""]
    return fields[0].split(",") if len(fields) == 1 else fields


def may_end_in_track(fields: Sequence[str]) -> bool:
    """True if the fields after the class may end in a track's id."""
    return len(fields) > 4 and fields[-1].isdecimal()


def without_track(fields: Sequence[str], keypoint_shape: tuple[int, int] | None) -> Sequence[str]:
    """Remove what a tracker adds to a row: a confidence, a whole number or both."""
    if keypoint_shape:
        count = 4 + keypoint_shape[0] * keypoint_shape[1]
        return fields[:count] if len(fields) - count in (1, 2) else fields
    if len(fields) <= 4:
        return fields
    return fields[:-1] if len(fields) % 2 else fields[:-2] if may_end_in_track(fields) else fields


def has_visibilities(values: np.ndarray) -> bool:
    return len(values) > 4 and (len(values) - 4) % 3 == 0 and set(values[6::3]) <= {0, 1, 2} and 2 in values[6::3]


def are_fractions(values: np.ndarray) -> bool:
    return not (np.abs(values - 0.5) > 1).any()


def set_geometry(item: DraftObject, values: np.ndarray, keypoint_shape: tuple[int, int] | None) -> None:
    columns = f"{len(values) + 1} values"
    ends_whole = len(values) > 4 and values[-1] % 1 == 0 and are_fractions(values[:-1])
    if keypoint_shape and len(values) != 4:
        count, width = keypoint_shape
        if len(values) != 4 + count * width:
            remedy = "Fix one of the two. If a track's id ends the row, pass --yolo-rows tracked"
            raise Fault("A row does not fit kpt_shape", remedy, f"{columns}, not {5 + count * width}")
        values, points = values[:4], values[4:].reshape(count, width)
        item.keypoints = points if width == 3 else np.column_stack([points, 2 * (points > 0).any(axis=1)])
        _check_fractions(item.keypoints[item.keypoints[:, 2] > 0, :2])
    elif has_visibilities(values):
        remedy = f"Add kpt_shape: [{(len(values) - 4) // 3}, 3] to data.yaml"
        if ends_whole:
            remedy += ". If it is a polygon and a track's id, pass --yolo-rows tracked"
        raise Fault("A row holds keypoints", remedy, columns)
    elif len(values) > 4 and len(values) % 2 == 0 and -1 in values[4:]:
        raise Fault("A row holds keypoints", f"Add kpt_shape: [{(len(values) - 4) // 2}, 2] to data.yaml", columns)
    elif ends_whole and (len(values) % 2 or values[-1] > 1):
        remedy = f"{IF_TRACKED}. For an angle, export the boxes' corners; for a keypoint's visibility, give kpt_shape"
        raise Fault("A row ends in a whole number, which could be a track's id or an angle", remedy, columns)
    elif len(values) % 2 or not len(values):
        remedy = (
            "Write `class cx cy w h` or `class x1 y1 x2 y2 ...`, without an angle. To pass over a confidence at the "
            "end, give --yolo-rows tracked or tracked-polygons. Poses need kpt_shape"
        )
        raise Fault("A row is neither a box nor a polygon", remedy, columns)
    _check_fractions(values)
    if len(values) == 4:
        x, y, box_width, box_height = values.tolist()
        item.box = (x - box_width / 2, y - box_height / 2, x + box_width / 2, y + box_height / 2)
    else:
        item.segmentation = [values]


def _check_fractions(values: np.ndarray) -> None:
    if not are_fractions(values):
        remedy = "Divide x by the image's width and y by its height"
        raise Fault("Coordinates are not fractions from 0 to 1", remedy, f"one is {np.abs(values).max():g}")
