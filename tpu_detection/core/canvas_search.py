"""Search for the few canvases that pad a data set's resized images least."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import product

import numpy as np

from tpu_detection.core.canvas import Size, round_up

_MOST_LENGTHS = 64
"""The search tries at most this many heights and widths, so a small `multiple` does not slow it."""


def best_canvases(sizes: Iterable[Size], count: int, multiple: int, rare: Iterable[Size] = ()) -> list[Size]:
    """Return at most `count` canvases that hold all `sizes` in few pixels, if each gets the smallest that holds it.

    The search adds one canvas at a time, and then replaces single canvases for as long as that saves pixels.

    multiple: the number that a canvas's sides must be a multiple of.
    rare: sizes that must fit too, but whose padding hardly counts, such as those of validation images.
    """
    weights = Counter({size: 1000 * images for size, images in Counter(sizes).items()}) + Counter(set(rare))
    tallest, widest = (round_up(max(sides), multiple) for sides in zip(*weights, strict=True))
    step = round_up(math.ceil(max(tallest, widest) / _MOST_LENGTHS), multiple)
    cells: Counter[Size] = Counter()
    for (height, width), weight in weights.items():
        cells[min(round_up(height, step), tallest), min(round_up(width, step), widest)] += weight

    choices = np.array([*product(*(sorted(set(sides)) for sides in zip(*cells, strict=True)))])
    holds = (choices[:, None] >= np.array([*cells])).all(2)
    areas = np.where(holds, choices.prod(1)[:, None], np.inf)  # [choices, cells]
    cell_weights = np.array([*cells.values()], float)

    def completed(kept: list[int]) -> tuple[float, list[int]]:
        pixels = np.minimum(areas, areas[kept].min(0, initial=np.inf)) @ cell_weights
        return pixels.min(), [*kept, int(pixels.argmin())]

    def extended(kept: list[int]) -> tuple[float, list[int]]:
        # No single replacement leads from a square to a landscape and a portrait, so every pair is tried.
        starts = [[each] for each in np.flatnonzero(choices[:, 0] == tallest).tolist()] if len(kept) == 1 else [kept]
        return min(map(completed, starts))

    least, chosen = completed([])
    while len(chosen) < count and (trial := extended(chosen))[0] < least:
        while trial[0] < least:
            least, chosen = trial
            trial = min(completed([each for each in chosen if each != dropped]) for dropped in chosen)
    return [(height, width) for height, width in choices[sorted(chosen)].tolist()]
