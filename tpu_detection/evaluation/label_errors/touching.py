"""Measure the overlap of every two boxes that touch, however little, without trying all pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from tpu_detection.core.records import Annotation, Detection

Objects = Sequence[Annotation | Detection]


class Pairs(NamedTuple):
    """Each array has an entry for each pair. Rows index the first list of objects, and columns the second."""

    rows: np.ndarray
    columns: np.ndarray
    iou: np.ndarray
    inside: np.ndarray
    """The share of the row's box that lies in the column's."""


def touching(first: Objects, second: Objects) -> Pairs:
    ours, theirs = boxes_of(first), boxes_of(second)
    rows, columns = shapely.STRtree(shapely.box(*theirs.T)).query(shapely.box(*ours.T))
    ours, theirs = ours[rows], theirs[columns]
    shared = (np.minimum(ours, theirs)[:, 2:] - np.maximum(ours, theirs)[:, :2]).prod(axis=1)
    return Pairs(rows, columns, shared / (areas(ours) + areas(theirs) - shared), shared / areas(ours))


def boxes_of(objects: Objects) -> np.ndarray:
    return np.array([each.box for each in objects], float).reshape(-1, 4)


def areas(boxes: np.ndarray) -> np.ndarray:
    """Return the boxes' areas. None is quite 0, so that one can divide by them."""
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).clip(1e-9)
