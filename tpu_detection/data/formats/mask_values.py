"""Decide whether a PNG mask's values are objects or classes, and split a class's pixels into objects."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tpu_detection.core.records import Rle
from tpu_detection.core.rle import crop_of, from_crop
from tpu_detection.data import masks
from tpu_detection.data.reading.ledger import is_much

_SPECK = 0.02
"""A region below this share of the largest one is a slip of the brush."""
_OCCLUDED = 0.1
"""The share of objects that something in front may cut in two. In Penn-Fudan it is 2%."""


def regions(mask: Rle) -> list[Rle]:
    """Split a mask into the parts that do not touch."""
    from scipy import ndimage  # It is slow to import, and only masks need it.

    pixels, top, left = crop_of(mask)
    numbered, _ = ndimage.label(pixels, np.ones((3, 3)))
    return [
        from_crop(numbered[rows, columns] == number, left + columns.start, top + rows.start, *mask["size"])
        for number, (rows, columns) in enumerate(ndimage.find_objects(numbered), 1)
    ]


def doubt_about(values: Mapping[Path, Mapping[int, Rle]], names: list[str]) -> tuple[str, Path] | None:
    """Return a sign that the values are classes, and a mask that shows it. `names` are any classes listed nearby."""
    if not (marked := {file: own for file, own in values.items() if own}):
        return None
    first = next(iter(marked))
    apart = [(file, value) for file, own in marked.items() for value, mask in own.items() if _lies_apart(mask)]
    uses = Counter(value for own in marked.values() for value in own)
    if len(apart) > (_OCCLUDED * uses.total() if len(uses) > 1 else 0):
        file, value = apart[0]
        return f"value {value} marks regions that lie apart, as {len(apart):,} of {uses.total():,} do", file
    if len(names) > 1:
        return f"{len(names):,} classes are listed beside them", first
    if all(map(_fill_their_image, marked.values())):
        return "no mask has a background of 0", first
    [(common, count)] = uses.most_common(1)
    if len(uses) <= len(marked) / 2 and is_much(len(marked) - count, len(marked)):
        lacking = next(file for file, own in marked.items() if common not in own)
        return f"the same {len(uses):,} values come and go from mask to mask", lacking
    return None


def _area(mask: Rle) -> float:
    return masks.mask_area(mask, *mask["size"])


def _lies_apart(mask: Rle) -> bool:
    areas = sorted(map(_area, regions(mask)))
    return len(areas) > 1 and areas[-2] >= max(_SPECK * areas[-1], 2)


def _fill_their_image(own: Mapping[int, Rle]) -> bool:
    height, width = next(iter(own.values()))["size"]
    return len(own) > 1 and sum(map(_area, own.values())) == height * width
