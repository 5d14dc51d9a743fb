import math
from itertools import combinations, product

import numpy as np
import pytest

from tpu_detection.core.canvas import canvases_holding, resized_size, smallest_canvas
from tpu_detection.core.canvas_search import best_canvases


def pixels(sizes, canvases):
    fits = all(canvases_holding(size, canvases) for size in sizes)
    return sum(math.prod(smallest_canvas([size], canvases)) for size in sizes) if fits else math.inf


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_search_is_close_to_trying_every_choice(count):
    sizes = [resized_size(size, 128, 224) for size in np.random.default_rng(0).integers(200, 640, (40, 2)).tolist()]
    least = min(pixels(sizes, each) for each in combinations(product(range(96, 225, 32), repeat=2), count))
    found = best_canvases(sizes, count, 32)
    assert len(found) == count and pixels(sizes, found) <= 1.01 * least
    assert best_canvases(sizes[::-1], count, 32) == found


def test_rare_sizes_fit_and_no_canvas_is_spare():
    assert best_canvases([(50, 100)] * 9, 6, 56, rare=[(120, 50)]) == [(56, 112), (168, 56)]
    assert best_canvases([(301, 301)], 6, 1) == [(301, 301)]


def test_two_canvases_give_up_the_square_that_one_needs():
    sizes = [(800, 1066)] * 5 + [(800, 1333), (1333, 800)] * 3
    assert best_canvases(sizes, 2, 32) == [(800, 1344), (1344, 800)]
