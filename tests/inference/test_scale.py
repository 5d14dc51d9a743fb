"""A run's scale: tiles where objects would vanish, and tiles and advice that keep to the scale of training."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection import Detector, InputSpec, Instances, OutputSpec, evaluate, load, load_config, predict, train
from tpu_detection.errors import InputError


def large_images(folder, size=(2000, 1500)):
    """Objects of 20 pixels."""
    folder.mkdir()
    for number in range(3):
        Image.new("L", size, 50 * number).save(folder / f"{number}.jpg")
    rows = "".join(f"{number}.jpg,cat,100,100,120,120\n" for number in range(3))
    (folder / "labels.csv").write_text("filename,class,xmin,ymin,xmax,ymax\n" + rows)
    return folder


@pytest.mark.parametrize("model", ["fasterrcnn", "retinanet", "ssdlite320_mobilenet_v3_large"])
def test_the_plan_tiles_where_objects_would_vanish(tmp_path, model):
    data = large_images(tmp_path / "data")
    tiled, whole = (train(data, model=model, tile=tile, device="cpu", dry_run=True)["config"] for tile in (None, 0))
    (side, _), tile = tiled["data"]["canvases"][0], tiled["data"]["tile"]
    assert 15 <= 20 * side / tile <= 20 and whole["data"]["tile"] == 0


def test_a_dataset_whose_objects_would_vanish_is_refused():
    target = {"boxes": torch.tensor([[8.0, 8, 20, 20]]), "labels": torch.tensor([1])}
    items = [(torch.full((3, 400, 600), value), target) for value in (0.1, 0.2, 0.3)]
    with pytest.raises(InputError, match=r"under 8 pixels.*tile=0"):
        train(items, config=tiny_config("fasterrcnn"), device="cpu", dry_run=True)
    assert train(items, config=tiny_config("fasterrcnn"), tile=0, device="cpu", dry_run=True)["plan"]


def test_a_run_that_tiled_by_itself_resumes_and_repeats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, run = tiny_shapes(tmp_path / "data"), tmp_path / "runs/data"
    arguments = {"config": tiny_config("fasterrcnn"), "image_size": (16, 32), "device": "cpu"}
    train(data, **arguments, max_hours=1e-9)
    assert train(data, **arguments)["resumed_from_step"] == 1
    again = train(data, config=run / "config.yaml", device="cpu", dry_run=True)["config"]
    assert load_config(run / "config.yaml").data.tile == again["data"]["tile"] == 32


def enlarge_boxes(document):
    for each in document["annotations"]:
        each["bbox"][2:] = 24, 24


def test_advice_has_the_scale_of_training(tmp_path, caplog):
    data, run = tiny_shapes(tmp_path / "data", edit=enlarge_boxes), tmp_path / "run"
    train(data, run, config=tiny_config("fasterrcnn"), image_size=(32, 64), device="cpu")
    assert json.loads(next(run.glob("checkpoints/*/checkpoint.json")).read_text())["scale"] == [0.5] * 3
    caplog.clear()
    predict(run, data, device="cpu")
    assert "--tile" not in caplog.text
    predict(run, Image.new("RGB", (384, 256)), device="cpu")
    assert "--tile 64." in caplog.text
    caplog.set_level("INFO", "tpu_detection")
    large = large_images(tmp_path / "large", (256, 192))
    evaluate(load(run), large, classes=["cat", "b", "c"], device="cpu")
    assert "scored with --tile 64," in caplog.text


class WhiteSquares(Detector):
    """It finds a white square only at the size that it has at half scale, 10 pixels."""

    trained_scale = (0.5, 0.5, 0.5)

    def __init__(self):
        super().__init__()
        self.inputs, self.outputs = InputSpec(64, 64), OutputSpec(2, max_detections=1, masks=True)
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def detect(self, images):
        rows, columns = ((self.normalize(images)[:, 0] > 1).any(axis).float() for axis in (2, 1))
        corner, sides = (torch.stack([f(columns, 1), f(rows, 1)], 1) for f in (torch.argmax, torch.sum))
        valid = ((sides - 10).abs() <= 1).all(1, keepdim=True)
        boxes = torch.cat([corner, corner + sides], 1)[:, None]
        return Instances(boxes, valid, valid.int(), valid * 0.9, torch.ones(len(valid), 1, 28, 28))


@pytest.mark.parametrize("tile", [64, 96, 128])
def test_smaller_tiles_keep_the_scale_of_training(tile):
    (image := Image.new("RGB", (256, 256))).paste("white", (108, 150, 128, 170))
    (found,) = predict(WhiteSquares(), image, tile=tile, device="cpu")
    np.testing.assert_allclose(found.boxes, [[108, 150, 128, 170]], atol=2)
    assert found.masks.shape == (1, 256, 256) and 300 < found.masks[0, 148:172, 106:130].sum() == found.masks.sum()
