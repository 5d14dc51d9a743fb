"""Warn when resizing an image makes its objects too small to find."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from tpu_detection.core.canvas import Size
from tpu_detection.core.records import Record
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.tiling import LEAST_TILE, SMALLEST_OBJECT, tile_size

logger = logging.getLogger(__name__)

_MOST_VANISHED = 0.05
_MOST_SHRINKING = 3


def warn_of_vanishing(records: Sequence[Record], inputs: InputSpec, tile: int | None) -> None:
    """Of labelled objects that were large enough before resizing."""
    counts, total = [], 0
    for record in records:
        boxes = np.array([each.box for each in record.annotations]).reshape(-1, 2, 2)
        sides = np.sqrt((boxes[:, 1] - boxes[:, 0]).prod(1))
        factor = _shrinking((record.height, record.width), inputs, tile)
        counts.append(int((sides < SMALLEST_OBJECT * factor).sum()) if factor >= 1.5 else 0)
        total += len(sides)
    if sum(counts) > _MOST_VANISHED * total:
        worst = records[int(np.argmax(counts))]
        logger.warning(
            f"Resizing leaves {sum(counts)} of {total} objects under {SMALLEST_OBJECT} pixels, too small to find, "
            f"as in {worst.path} ({worst.width}x{worst.height}). {_advice(inputs, tile)}"
        )


def shrinking_warning(name: str, size: Size, inputs: InputSpec, tile: int | None) -> str | None:
    """For an image without labels, whose objects' sizes are not known."""
    if (factor := _shrinking(size, inputs, tile)) < _MOST_SHRINKING:
        return None
    return (
        f"{name} is shrunk {factor:.1f} times, so objects under {SMALLEST_OBJECT * factor:.0f} pixels vanish, "
        f"if it has any. {_advice(inputs, tile)}"
    )


def _shrinking(size: Size, inputs: InputSpec, tile: int | None) -> float:
    size = tile_size(size, tile)
    return math.sqrt(math.prod(size) / math.prod(inputs.resized(size)))


def _advice(inputs: InputSpec, tile: int | None) -> str:
    side = max(min(inputs.resized((1, 1))), LEAST_TILE)
    return f"Use a smaller --tile, such as {side}." if tile else f"Cut the images into tiles with --tile {side}."
