"""The overlapping tiles that a large image is cut into."""

import math
from typing import NamedTuple

from tpu_detection.core.canvas import Size
from tpu_detection.errors import InputError

LEAST_TILE = 32
SMALLEST_OBJECT = 8
"""Pixels a side, after resizing. Detectors find few objects that are smaller."""
_LEAST_OVERLAP = 0.25


class Window(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def check_tile(tile: int | None) -> None:
    if tile is not None and not (isinstance(tile, int) and tile >= LEAST_TILE):
        raise InputError(f"The tile size is {tile!r}. Give a side in pixels, of {LEAST_TILE} or more.")


def tile_size(image: Size, tile: int | None) -> Size:
    return image if tile is None else (min(image[0], tile), min(image[1], tile))


def tile_grid(image: Size, tile: int) -> dict[tuple[int, int], Window]:
    """Windows of one size that cover the image, by row and column."""
    height, width = tile_size(image, tile)
    return {
        (row, column): Window(left, top, left + width, top + height)
        for row, top in enumerate(_starts(image[0], height))
        for column, left in enumerate(_starts(image[1], width))
    }


def _starts(length: int, tile: int) -> list[int]:
    gaps = math.ceil((length - tile) / (tile * (1 - _LEAST_OVERLAP)))
    return [(length - tile) * index // max(gaps, 1) for index in range(gaps + 1)]
