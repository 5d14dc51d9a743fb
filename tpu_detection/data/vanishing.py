"""Tell when resizing an image makes its objects too small to find, and which tiles would keep them."""

import logging
from collections.abc import Sequence

import numpy as np

from tpu_detection.core.canvas import Size, round_up
from tpu_detection.core.records import Record
from tpu_detection.core.scale import Scale, resize_factor, tile_for
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.tiling import SMALLEST_OBJECT, tile_size

logger = logging.getLogger(__name__)

_MOST_VANISHED = 0.05
_MILD_SHRINKING = 1 / 1.5
"""Objects that vanish at a greater factor than this were tiny to begin with."""
_FAR_SMALLER, _FAR_SMALLER_THAN_TRAINED = 1 / 3, 1 / 2


def vanishing(records: Sequence[Record], inputs: InputSpec, tile: int | None) -> str | None:
    """Return a sentence on the labelled objects that resizing leaves too small, if they are more than a few."""
    factors = {size: resize_factor(tile_size(size, tile), inputs) for size in {(r.height, r.width) for r in records}}
    counts = [_vanished(record, factors[record.height, record.width]) for record in records]
    total = sum(len(record.annotations) for record in records)
    if sum(counts) <= _MOST_VANISHED * total:
        return None
    worst = records[int(np.argmax(counts))]
    return (
        f"Resizing leaves {sum(counts)} of {total} objects under {SMALLEST_OBJECT} pixels, too small to find, as in "
        f"{worst.path} ({worst.width}x{worst.height})."
    )


def tile_that_keeps(records: Sequence[Record], inputs: InputSpec) -> int:
    """Return the largest tile in which nearly all objects keep twice the smallest size, without enlarging any."""
    small = float(np.quantile([side for record in records for side in _sides(record)], _MOST_VANISHED))
    return round_up(tile_for(min(2 * SMALLEST_OBJECT / small, 1), inputs), 32)


def tile_at_trained_scale(records: Sequence[Record], inputs: InputSpec, trained: Scale) -> int | None:
    """Return a tile to score in, if objects vanish because these images shrink far more than the training images."""
    least = min(resize_factor((record.height, record.width), inputs) for record in records)
    if least > _FAR_SMALLER_THAN_TRAINED * trained.least or not (cause := vanishing(records, inputs, None)):
        return None
    tile = tile_for(trained.usual, inputs)
    logger.info(
        "%s So the images are scored with --tile %d, which has the scale of training. Predict with it too.", cause, tile
    )
    return tile


def warn_of_vanishing(
    records: Sequence[Record], inputs: InputSpec, tile: int | None, trained: Scale | None = None
) -> None:
    if text := vanishing(records, inputs, tile):
        side = tile_for(trained.usual, inputs) if trained else tile_that_keeps(records, inputs)
        # At the scale of training, smaller tiles would not help.
        is_remedy = side < (tile or max(min(record.height, record.width) for record in records))
        logger.warning("%s %s", text, _advice(side, tile) if is_remedy else "Train with --tile to keep such objects.")


def shrinking_warning(name: str, size: Size, inputs: InputSpec, tile: int | None, trained: Scale | None) -> str | None:
    """Return a warning if an unlabelled image is shrunk so far that its objects may vanish.

    It can only be a warning: the image may show more than a training image, or the same with more pixels.
    """
    factor = resize_factor(tile_size(size, tile), inputs)
    if factor > (_FAR_SMALLER_THAN_TRAINED * trained.least if trained else _FAR_SMALLER):
        return None
    if trained is None:
        return (
            f"{name} is shrunk {1 / factor:.1f} times, so objects under {SMALLEST_OBJECT / factor:.0f} pixels vanish, "
            f"if it has any. {_advice(tile_for(1, inputs), tile)}"
        )
    return (
        f"{name} is shrunk {trained.usual / factor:.1f} times more than the training images were. If its objects have "
        f"as many pixels as theirs, the model sees them too small. {_advice(tile_for(trained.usual, inputs), tile)}"
    )


def _sides(record: Record) -> list[float]:
    return [((x2 - x1) * (y2 - y1)) ** 0.5 for x1, y1, x2, y2 in (each.box for each in record.annotations)]


def _vanished(record: Record, factor: float) -> int:
    return sum(side * factor < SMALLEST_OBJECT for side in _sides(record)) if factor <= _MILD_SHRINKING else 0


def _advice(side: int, tile: int | None) -> str:
    return f"Use the smaller --tile {side}." if tile else f"Cut the images into tiles with --tile {side}."
