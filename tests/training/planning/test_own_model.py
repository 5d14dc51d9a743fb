"""`train(model=...)`, and `load`, `evaluate` and `predict` on its runs."""

import copy
import json
import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import tpu_detection
from tests.detectors import tiny_model
from tests.families import retinanet
from tests.tiny_runs import in_new_process, logged_losses, output_of, saved_tensors, tiny_shapes
from tpu_detection import InputError, evaluate, load, predict, train
from tpu_detection.cli import main
from tpu_detection.training import api

CentreDetector = runpy.run_path(str(Path(__file__).parents[3] / "scripts/own_model.py"))["CentreDetector"]
SHORT = {"data": {"val_every": 3}, "train": {"max_steps": 2}}


def test_the_example_learns_and_is_taken_back(tmp_path, capsys):
    torch.manual_seed(0)
    data, run, model = tiny_shapes(tmp_path / "data", 60), tmp_path / "run", CentreDetector(4, 64)
    config = {
        "data": {"val_every": 5},
        "train": {"batch_size": 4, "epochs": 10, "eval_every": 10},
        "optimizer": {"name": "adamw", "lr": 2e-3},
        "schedule": {"warmup_steps": 10},
    }
    metrics = train(data, run, model=model, config=config, device="cpu")
    assert metrics["box_ap50"] > 60 and "edges" in (run / "log.jsonl").read_text()
    chart = (run / "report.html").read_text().partition("<h3>Loss</h3>")[2].partition("</figure>")[0]
    assert "</i>edges<" in chart and chart.count("<polyline") == 3
    assert "CentreDetector" not in (run / "config.yaml").read_text()

    loaded = load(run, model=CentreDetector(4, 64))
    for each in (loaded, model):
        assert evaluate(each, data, device="cpu")["box_ap"] == metrics["box_ap"]
    path = data / "shapes_0001.png"
    array = np.array(Image.open(path))
    images = [path, Image.open(path), array, torch.tensor(array).permute(2, 0, 1) / 255]
    results = predict(loaded, images, score_threshold=0.2, device="cpu")
    assert [each.path for each in results] == [path, None, None, None] and loaded.score_threshold == 0.05
    for each in results:
        assert len(each.boxes) and set(each.names) <= {"circle", "square", "triangle"} and each.draw().size == (96, 64)
        np.testing.assert_allclose(each.boxes, results[0].boxes, atol=1e-3)

    with pytest.raises(InputError, match=r"head.weight was \[7, 128, 3, 3\] and is now \[8"):
        load(run, model=CentreDetector(5, 64))
    for change, message in ({"min_size": 32}, "min_size was 64 and is now 32"), ({"std": (2, 2, 2)}, "std was"):
        other = CentreDetector(4, 64)
        other.inputs, before = replace(other.inputs, **change), copy.deepcopy(other.state_dict())
        with pytest.raises(InputError, match=message):
            load(run, model=other)
        torch.testing.assert_close(other.state_dict(), before)
    loaded.class_names = ["", "square", "circle", "triangle"]
    with pytest.raises(InputError, match=r"'square' at another place.*class_layers"):
        train(data, model=loaded, device="cpu", dry_run=True)
    for command in (["predict", str(path)], ["export", "--format", "onnx", "--out", str(tmp_path / "export")]):
        assert main([*command, "--checkpoint", str(run)]) == 1
        assert "load(run, model=my_model)" in capsys.readouterr().err


def test_a_stock_model_trains_resumes_and_gets_its_weights(shapes, tmp_path):
    first = tpu_detection.to_torchvision(tiny_model(classes=4))
    first.rpn.eval()
    second, start = copy.deepcopy(first), copy.deepcopy(first.state_dict())
    run = partial(train, shapes, config=SHORT, device="cpu")
    run(tmp_path / "whole", model=first)
    run(tmp_path / "parts", model=copy.deepcopy(second), max_hours=1e-9)
    assert run(tmp_path / "parts", model=second)["resumed_from_step"] == 1
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    changed = {key.partition(".")[0] for key, value in first.state_dict().items() if not value.equal(start[key])}
    assert changed == {"backbone", "roi_heads"} and not isinstance(first, tpu_detection.Detector)
    (found,) = predict(first, shapes / "shapes_0001.png", score_threshold=0, device="cpu")
    assert found.masks.shape == (6, 64, 96) and found.keypoints is None

    with pytest.raises(InputError, match=r"other settings:\s+model.options.layers"):
        run(tmp_path / "parts", model=tiny_model(classes=4, mask_head=nn.Conv2d(8, 8, 1)))


def test_without_a_config_the_settings_are_chosen_and_no_model_is_built(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "build_model", None)
    assert train(shapes, tmp_path, model=retinanet(4), max_steps=1, device="cpu")["finished"]


class Shared(CentreDetector):
    def __init__(self):
        super().__init__(4, 64)
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 128, 8, 8), nn.ReLU(), nn.Conv2d(128, 128, 1), nn.ReLU(), nn.Conv2d(128, 128, 1)
        )
        self.backbone[4].weight = self.backbone[2].weight
        self.register_buffer("attention_mask", torch.tensor([-torch.inf]))
        self.score_threshold = 0.0


def train_shared(data, out, device):
    torch.manual_seed(0)
    train(data, out, model=Shared(), config=SHORT, device=device)


def test_an_own_class_with_tied_weights_on_two_chips(xla, shapes, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    process = in_new_process(train_shared, shapes, two, "xla", CPU_NUM_DEVICES="2")
    train_shared(shapes, one, "cpu")
    output_of(process)
    metrics = json.loads((two / "metrics.json").read_text())
    assert [metrics[key] for key in ("devices", "compiles", "fallbacks")] == [2, 2, 0]
    assert logged_losses(two) == pytest.approx(logged_losses(one), rel=1e-4)
    torch.testing.assert_close(saved_tensors(two, 2), saved_tensors(one, 2), rtol=1e-3, atol=1e-4)


def resizing_on_its_own():
    model = retinanet(4)
    model.transform.resize = lambda *each: each
    return model


def changed(**methods):
    return type("Mine", (Shared,), methods)()


@pytest.mark.parametrize(
    ("new_model", "message"),
    [
        (lambda: nn.Linear(1, 1), "subclasses tpu_detection.Detector"),
        (tpu_detection.Detector, "inputs is missing"),
        (lambda: retinanet(91), "num_classes=91, but the data needs 4"),
        (resizing_on_its_own, "replaced transform.resize"),
        (lambda: changed(losses=lambda *_: torch.zeros(())), "Mine.losses must return a dict"),
        (lambda: changed(detect=lambda *_: []), "Mine.detect must return Instances"),
        (
            lambda: changed(detect=lambda *each: (found := Shared.detect(*each))._replace(labels=found.labels * 0)),
            "label 0",
        ),
    ],
)
def test_a_model_that_cannot_work_is_named(new_model, message, shapes, tmp_path):
    with pytest.raises(InputError, match=message):
        train(shapes, tmp_path / "run", model=new_model(), config=SHORT, device="cpu")
