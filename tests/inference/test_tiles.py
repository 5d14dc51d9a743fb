import json
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection import InputError, evaluate, load, predict, to_torchvision, train
from tpu_detection.cli import main
from tpu_detection.config import DataConfig
from tpu_detection.core import rle
from tpu_detection.core.records import Detection
from tpu_detection.core.tiling import Window, tile_grid
from tpu_detection.data.for_training import Needs, from_files
from tpu_detection.inference.exported import OneAtATime
from tpu_detection.inference.tiles import join_tiles, tiled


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


def drawn(strokes, size=(200, 200), width=5):
    """A channel for each stroke, so that they can cross."""
    layers = [Image.new("L", size) for _ in strokes]
    for layer, points in zip(layers, strokes, strict=True):
        ImageDraw.Draw(layer).line([tuple(each) for each in points], 1, width, joint="curve")
    return np.dstack(layers)


def islands(pixels):
    picture = Image.fromarray(pixels).copy()
    while (left := np.asarray(picture) == 1).any():
        ImageDraw.floodfill(picture, tuple(np.argwhere(left)[0, ::-1].tolist()), 0)
        yield left & (np.asarray(picture) == 0)


TWO_TILES = {(0, 0): Window(0, 0, 64, 64), (0, 1): Window(2, 0, 66, 64)}
TURN = np.linspace(0, 2 * np.pi, 60)
RING = np.stack([np.cos(TURN), np.sin(TURN)], 1)
STROKES = {
    "slanted": [[(10, 10), (190, 110)]],
    "crossing in an overlap": [[(8, 10), (100, 40)], [(8, 40), (100, 10)]],
    "crossing where four tiles meet": [[(10, 10), (190, 190)], [(10, 98), (98, 10)]],
    "side by side": [[(10, 10 + gap), (180, 170 + gap)] for gap in (0, 10, 20)],
    "rings": [100 + radius * RING for radius in (25, 70, 85)],
    "hairpin": [[(190, 10), (20, 10), (20, 30), (190, 30)]],
    "wave": [np.stack([10 + 28 * TURN, 55 + 40 * np.sin(3 * TURN)], 1)],
}


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("name", STROKES)
def test_masks_decide_which_pieces_are_one_object(name, in_pieces):
    """in_pieces: whether a tile gives a detection for each island of an object."""
    image = drawn(STROKES[name])

    def found_in(pixels, split=in_pieces):
        layers = [(number, each) for number, each in enumerate(pixels.transpose(2, 0, 1)) if each.any()]
        masks = [(number, each) for number, layer in layers for each in (islands(layer) if split else [layer])]
        # Neighbouring tiles are sure of different objects.
        return [
            replace(perfect(mask[:, :, None].astype(np.uint8))[0], score=0.55 + (number + mask.sum()) % 2 * 0.4)
            for number, mask in masks
        ]

    ((_, found),) = tiled(OneAtATime(found_in), 64).predict([(0, image)])
    expected = found_in(image, split=False)
    assert sorted((d.box, d.mask["counts"]) for d in found) == sorted((d.box, d.mask["counts"]) for d in expected)


def test_equal_boxes_with_other_masks_stay_two_objects():
    rising, falling = (perfect(drawn([ends], (64, 64)))[0] for ends in ([(0, 60), (63, 4)], [(0, 4), (63, 60)]))
    assert len(join_tiles({(0, 0): [rising], (0, 1): [falling]}, TWO_TILES, (64, 66))) == 2


def test_a_speck_in_two_masks_does_not_join_them():
    masks = np.zeros((2, 64, 64, 1), np.uint8)
    masks[0, :20], masks[1, 40:], masks[0, 30, 32], masks[1, 30, 30] = 1, 1, 1, 1
    assert len(join_tiles(dict(zip(TWO_TILES, map(perfect, masks), strict=True)), TWO_TILES, (64, 66))) == 2


def test_an_object_that_is_hidden_at_a_seam_keeps_its_far_part():
    image = np.zeros((64, 112, 1), np.uint8)
    image[5:60, 2:58], image[5:15, 70:90] = 1, 1
    ((_, found),) = tiled(OneAtATime(perfect), 64).predict([(0, image)])
    assert [each.box for each in found] == [(2, 5, 90, 60)]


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
    image = data / "shapes_0001.png"
    (cut,), (whole,) = (predict(run, image, score_threshold=0, tile=each) for each in (None, 0))
    assert len(whole) == 4 < len(cut) and cut.masks.shape[1:] == (64, 96)

    export = tmp_path / "export"
    assert main(["export", "--checkpoint", str(run), "--format", "torchvision", "--out", str(export)]) == 0
    loaded, exported = load(run), runpy.run_path(str(export / "model.py"))["load"]
    for model in (loaded, exported(), exported(pad_as_trained=False)):
        assert len(model([torch.rand(3, 48, 40)])) == 1
        with pytest.raises(ValueError, match=r"is 49x40.*tiles of 48"):
            model([torch.rand(3, 48, 40), torch.rand(3, 40, 49)])
    with pytest.raises(InputError, match="tiles of 48"):
        to_torchvision(loaded)
    for source in (loaded, export):
        counts = [len(predict(source, image, score_threshold=0, tile=each)[0]) for each in (None, 0, 64)]
        assert counts[:2] == [len(cut), 4] and counts[2] >= 4
    loaded.trained_tile = None
    assert len(to_torchvision(loaded)([torch.rand(3, 64, 96)])) == 1
