"""Kaggle's masks: pairs of a run's first pixel, counted from 1, and its length."""

import re
from collections.abc import Sequence

import numpy as np

from tpu_detection.core.records import Rle
from tpu_detection.core.rle import crop_of, from_counts, from_crop
from tpu_detection.core.sampling import spread
from tpu_detection.data.formats.csv_columns import RUN_ROLES, column_key
from tpu_detection.data.formats.table_reading import TableReading
from tpu_detection.data.reading.parsing import EXPORT_AGAIN
from tpu_detection.data.reading.problems import WRONG_IMAGE, Fault, show, show_size
from tpu_detection.data.reading.raw_labels import DraftImage

_DOWN, _ACROSS = RUN_ROLES
_SAMPLED_MASKS = 200


def parse_runs(cell: str) -> np.ndarray:
    """Return the pixels at which runs start and stop, in order and counted from 0."""
    words = re.findall(r"[^\s,\[\]]+", cell)
    if len(words) % 2 or not all(word.isdecimal() and len(word) < 16 for word in words):
        raise Fault("A mask is not pairs of a start and a length", EXPORT_AGAIN, show(cell))
    pairs = np.array(list(map(int, words)), np.int64).reshape(-1, 2)
    starts, lengths = pairs[np.argsort(pairs[:, 0])].T
    edges = np.stack([starts - 1, starts - 1 + lengths], 1)[lengths > 0].ravel()
    if (np.diff(edges, prepend=0) < 0).any():
        remedy = "Count each start from the image's first pixel, which is 1, and not from 0 or from the run before"
        raise Fault("A mask's runs overlap, or start before the image", remedy, show(cell))
    edges, repeats = np.unique(edges, return_counts=True)
    return edges[repeats == 1]  # Runs that touch are one.


def order_of_runs(column: str, masks: Sequence[tuple[DraftImage, np.ndarray]], reading: TableReading) -> str:
    """Return which of RUN_ROLES the masks follow. The wrong order gives stripes, unless the image is square."""
    if stated := [role for role in RUN_ROLES if role in reading.given]:
        return stated[0]
    sized = [(edges, size) for image, edges in spread(masks, _SAMPLED_MASKS) if (size := reading.size(image))]
    down, across = (sum(_open_sides(edges, size[axis]) for edges, size in sized) for axis in (0, 1))
    is_kaggles = column_key(column) == "encodedpixels"
    if not sized or 2 * down < across or (is_kaggles and not 2 * across < down):
        return _DOWN
    if 2 * across < down and not is_kaggles:
        return _ACROSS
    raise Fault(
        "The masks' runs could go down the columns, or across the rows",
        f"Say which with --columns {_DOWN}={column} or --columns {_ACROSS}={column}",
        file=masks[0][0].label_file,
    )


def as_mask(edges: np.ndarray, size: tuple[int, int], order: str) -> Rle:
    height, width = size
    if len(edges) and edges[-1] > height * width:
        raise Fault("A mask's runs go past its image", WRONG_IMAGE, f"to pixel {edges[-1]:,} of {show_size(size)}")
    counts = np.trim_zeros(np.diff(edges, prepend=0, append=height * width), "b")
    if order == _DOWN or not len(edges):
        return from_counts(counts, height, width)
    transposed = crop_of(from_counts(counts, width, height))
    return from_crop(transposed.pixels.T, transposed.top, transposed.left, height, width)


def _open_sides(edges: np.ndarray, line: int) -> int:
    """Count the pixels that differ from their neighbour in the next line, if lines are `line` pixels long."""
    return int(np.diff(np.sort(np.concatenate([edges, edges + line])))[::2].sum())
