import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from tests.evaluation.scenes import HEIGHT, WIDTH, found, thing
from tpu_detection.core import rle
from tpu_detection.core.records import KeypointSchema
from tpu_detection.evaluation.drawing import can_write, draw
from tpu_detection.evaluation.placement import Placer

BLACK = Image.new("RGB", (WIDTH, HEIGHT))


@pytest.mark.parametrize(("make", "zoom"), [(thing, 1), (found, 1), (found, 3)])
def test_a_mask_is_tinted_on_a_copy(make, zoom):
    lit = np.array(draw(BLACK, [make(1, 20, 25, side=20)], ["cat"], zoom=zoom)).any(axis=2)[::zoom, ::zoom]
    assert lit.shape == (HEIGHT, WIDTH) and lit[25:45, 20:40].all()
    assert not lit[25:, :19].any() and not lit[25:, 42:].any() and not lit[47:].any()
    assert BLACK.getbbox() is None


def test_only_keypoints_that_are_there_are_drawn_and_joined():
    schema = KeypointSchema(("a", "b", "c"), skeleton=((0, 1), (1, 2)))
    points = np.array([[20.0, 30, 2], [60, 30, 1], [60, 50, 0]])
    lit = np.array(draw(BLACK, [thing(1, 0, 0, keypoints=points)], ["cat"], schema)).any(axis=2)
    assert lit[30, 40] and not lit[34:].any()


@pytest.mark.parametrize("name", ["猫", "two\nlines", "", "x" * 500], ids=range(4))
def test_odd_names_and_an_empty_mask_still_give_a_box(name):
    empty = rle.from_counts([HEIGHT * WIDTH], HEIGHT, WIDTH)
    lit = np.array(draw(BLACK.convert("L"), [found(1, 20, 25, mask=empty)], [name])).any(axis=2)
    assert lit[35, 25] and not lit[30, 25]


@pytest.mark.parametrize(
    "names", [("行人", "汽车"), ("кот", "пёс"), ("\U000f0001", "\U000f0002"), ("a" * 60 + "1", "a" * 60 + "2")]
)
def test_names_in_any_script_can_be_told_apart(names):
    first, second = (draw(Image.new("RGB", (400, 200)), [found(1, 50, 50, mask=None)], [name]) for name in names)
    assert first.tobytes() != second.tobytes()
    assert can_write("café") and not can_write("\U000f0001")


def test_captions_hide_neither_small_objects_nor_one_another():
    corners = np.random.default_rng(0).uniform(0, 380, (120, 2))
    boxes = np.hstack([corners, corners + 12])
    placer = Placer(400, 400, boxes)
    places = np.array([[*each, each[0] + 40, each[1] + 11] for box in boxes if (each := placer.beside(box, 40, 11))])
    overlaps = box_iou(torch.tensor(places), torch.tensor(np.vstack([places, boxes]))).fill_diagonal_(0)
    assert len(places) > 60 and overlaps.max() < 1e-6 and 0 <= places.min() < places.max() <= 400
