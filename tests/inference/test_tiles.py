import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection import evaluate, predict, train
from tpu_detection.config import DataConfig
from tpu_detection.core import rle
from tpu_detection.core.records import Detection
from tpu_detection.core.tiling import tile_grid
from tpu_detection.data.sources import Needs, from_files
from tpu_detection.inference.exported import OneAtATime
from tpu_detection.inference.tiles import tiled


def perfect(pixels):
    """Detects each value of the first channel as one object, all of one class."""
    masks = [rle.from_pixels(pixels[:, :, 0] == value) for value in np.setdiff1d(pixels[:, :, 0], 0)]
    boxes = [coco_mask.toBbox(mask).tolist() for mask in masks]
    return [
        Detection(1, (x, y, x + w, y + h), w * h / 1e4, mask) for (x, y, w, h), mask in zip(boxes, masks, strict=True)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_objects_across_seams_come_out_whole_and_once(seed):
    rng = np.random.default_rng(seed)
    image = np.zeros((*rng.integers(60, 330, 2), 3), np.uint8)
    for value in range(1, 60):
        (top, left), (height, width) = rng.integers(image.shape[:2]), rng.integers(6, 150 if value < 4 else 40, 2)
        if not image[top : top + height, left : left + width].any():
            image[top : top + height, left : left + width] = value
    ((key, found),) = tiled(OneAtATime(perfect), 64).predict([("key", image)])
    assert key == "key" and len(found) > 4
    assert sorted((d.box, d.mask["counts"]) for d in found) == sorted((d.box, d.mask["counts"]) for d in perfect(image))


@pytest.mark.parametrize("length", [1, 63, 64, 65, 112, 113, 1000])
def test_tiles_have_one_size_and_overlap_by_a_quarter(length):
    windows = list(tile_grid((64, length), 64).values())
    assert {each.right - each.left for each in windows} == {min(length, 64)}
    assert (windows[0].left, windows[-1].right) == (0, length)
    assert (np.diff([each.left for each in windows]) <= 48).all()


def test_a_tiles_labels_lie_on_its_pixels(shapes):
    data = from_files(shapes, Needs(DataConfig(tile=40)))
    assert len(data.examples) == 6 * len(data.train.records)
    for record in data.examples:
        example = data.read(record)
        whole = np.asarray(Image.open(record.path))
        assert np.array_equal(example.image.permute(1, 2, 0), whole[record.top :, record.left :][:40, :40])
        for box, (inside, top, left) in zip(example.boxes.tolist(), example.masks, strict=True):
            assert box == pytest.approx([left, top, left + inside.shape[1], top + inside.shape[0]], abs=2.5)
            colours = example.image[:, top : top + inside.shape[0], left : left + inside.shape[1]][:, inside]
            assert inside.sum() < 20 or (colours == colours.median(1).values[:, None]).all(0).float().mean() > 0.7


def test_a_tiled_run_has_one_canvas_and_goes_on_tiling(tmp_path):
    data, run = tiny_shapes(tmp_path / "data"), tmp_path / "run"
    config = tiny_config(model={"options": {"min_size": 64, "max_size": 64}})
    train(data, run, config=config, tile=48, device="cpu")
    assert json.loads((run / "run.json").read_text())["config"]["data"]["canvases"] == [[64, 64]]
    evaluate(run, data, device="cpu", save_results=tmp_path / "found.json")
    assert (tmp_path / "found.json").read_text() == (run / "results.json").read_text()
    (cut,), (whole,) = (predict(run, data / "shapes_0001.png", score_threshold=0, tile=each) for each in (None, 0))
    assert len(whole) == 4 < len(cut) and cut.masks.shape[1:] == (64, 96)
