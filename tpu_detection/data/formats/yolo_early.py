"""How the first two releases guessed at a tracker's columns. Their runs resume on that reading."""

from collections.abc import Sequence

import numpy as np

from tpu_detection.data.formats import yolo_rows
from tpu_detection.data.formats.yolo_polygons import LongRow
from tpu_detection.data.reading import parsing


def without_track(fields: Sequence[str], keypoint_shape: tuple[int, int] | None) -> Sequence[str]:
    if not yolo_rows.may_end_in_track(fields):
        return fields
    if not keypoint_shape:
        values = parsing.numbers(list(fields), "the row")
        is_last_point = len(fields) % 2 == 0 and values[-1] <= 1
        if is_last_point or yolo_rows.has_visibilities(values) or not yolo_rows.are_fractions(values[:-1]):
            return fields
    return yolo_rows.without_track(fields, keypoint_shape)


def drop_first_tracks(rows: Sequence[LongRow], has_tracks: bool) -> None:
    """Reread rows in which no track was found: a confidence and the track 0 or 1 look like a last point."""
    are_polygons = all(len(row.values) >= 8 and row.values[-1] == 1 != row.values[-3] for row in rows)
    are_boxes = all(len(row.values) == 6 and np.isin(row.values[-1], (0, 1)) for row in rows)
    if (are_polygons and has_tracks) or (are_boxes and (has_tracks or len(rows) > 1)):
        for row in rows:
            row.item.segmentation = None
            yolo_rows.set_geometry(row.item, row.values[:-2], None)
