import numpy as np
import pytest
from pycocotools import mask as coco_mask

from tpu_detection.core import rle


def encoded(bitmap):
    counts = coco_mask.encode(np.asfortranarray(bitmap, np.uint8))["counts"]
    return {"size": list(bitmap.shape), "counts": counts.decode()}


def test_a_crop_encodes_as_pycocotools_encodes_the_whole_image():
    random = np.random.default_rng(0)
    for _ in range(300):
        height, width = random.integers(1, 7, 2).tolist()
        top, bottom = sorted(random.integers(0, height + 1, 2))
        left, right = sorted(random.integers(0, width + 1, 2))
        bitmap = np.zeros((height, width), bool)
        crop = bitmap[top:bottom, left:right]
        crop[:] = random.random(crop.shape) < random.choice([0, 0.5, 1])
        assert rle.from_crop(crop, left, top, height, width) == encoded(bitmap)


def test_runs_of_any_length_are_added_up_exactly():
    random = np.random.default_rng(0)
    for _ in range(200):
        counts = (10 ** random.uniform(0, 7, random.integers(1, 12))).astype(int)
        mask = rle.from_counts(counts, int(counts.sum()), 1)
        assert rle.checked(mask["counts"], int(counts.sum()), 1) == mask
        with pytest.raises(ValueError, match="do not add up"):
            rle.checked(mask["counts"], int(counts.sum()) + 1, 1)


@pytest.mark.parametrize(
    "counts", ["", "05", "b'4'", "é", "o" * 30 + "0", "T", "5O", "oooooo?", "3", [5, -1], [1.5, 2.5], None]
)
def test_damaged_runs_are_noticed(counts):
    assert rle.checked("4", 2, 2) == rle.checked([4], 2, 2)
    with pytest.raises(ValueError, match=r"run-length text|do not add up"):
        rle.checked(counts, 2, 2)
