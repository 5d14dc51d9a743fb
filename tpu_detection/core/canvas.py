"""Canvases: the few padded image sizes that a model is compiled for. Sizes are (height, width)."""

import math
from collections.abc import Iterable, Sequence

from tpu_detection.errors import InputError

Size = tuple[int, int]


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def resized_size(size: Size, min_size: int, max_size: int) -> Size:
    """Return the size that torchvision's detectors resize an image to."""
    scale = min(min_size / min(size), max_size / max(size))
    return max(math.floor(size[0] * scale), 1), max(math.floor(size[1] * scale), 1)


def default_canvases(min_size: int | Sequence[int], max_size: int, multiple: int = 32) -> list[Size]:
    """Return a landscape canvas, a portrait one, and the square that holds a mix of both."""
    largest_min_size = min_size if isinstance(min_size, int) else max(min_size)
    short, long = round_up(min(largest_min_size, max_size), multiple), round_up(max_size, multiple)
    return list(dict.fromkeys([(short, long), (long, short), (long, long)]))


def canvases_holding(size: Size, canvases: Sequence[Size]) -> list[Size]:
    return [(height, width) for height, width in canvases if height >= size[0] and width >= size[1]]


def smallest_canvas(sizes: Iterable[Size], canvases: Sequence[Size]) -> Size:
    """Return the canvas of least area that holds every one of `sizes`."""
    height, width = map(max, zip(*sizes, strict=True))
    fitting = canvases_holding((height, width), canvases)
    if not fitting:
        raise InputError(
            f"The resized images need a canvas of {height}x{width} (height x width), and none of "
            f"{list(canvases)} holds that. Add a larger canvas, or lower min_size and max_size."
        )
    return min(fitting, key=math.prod)
