"""A run that starts from another is compared with it."""

import json
import shutil

import pytest

from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection import Callback, evaluate, train
from tpu_detection.commands.score_table import describe
from tpu_detection.core.records import Detection
from tpu_detection.inference.scoring import model_outcome

CONFIG = tiny_config("fasterrcnn", train={"max_steps": 1})


@pytest.fixture(scope="module")
def parent(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "first"
    assert "parent" not in train(shapes, folder, config=CONFIG, classes=["circle", "square"], device="cpu")
    return folder


def test_both_are_scored_on_the_classes_and_unseen_images_that_they_share(parent, shapes, tmp_path, monkeypatch):
    seen, ended = {}, {}

    def perfect(predictor, split, *_, detect=model_outcome.detect):
        """Stand in for a parent that has learnt its classes. The run's loop keeps the real function."""
        seen.update(detect(predictor, split, *_))
        return {r.image_id: [Detection(a.label, a.box, 0.9) for a in r.annotations] for r in split.records}

    class Tracker(Callback):
        def on_end(self, run, metrics):
            ended.update(metrics)

    monkeypatch.setattr(model_outcome, "detect", perfect)
    metrics = train(shapes, tmp_path, config=CONFIG, weights=parent / "best", device="cpu", callbacks=[Tracker()])
    entry = metrics["parent"]
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert (entry["name"], entry["images"], entry["classes_left_out"]) == ("first at step 1", 3, ["triangle"])
    assert seen.keys() == {1, 4, 7} and entry["scores"]["box_ap"] == pytest.approx(100) and entry["is_worse"]
    for text in (describe(metrics), (tmp_path / "report.html").read_text()):
        assert "worse than its parent, first at step 1" in text and str(parent) not in text
    assert ended.items() <= metrics.items() and not any(isinstance(each, dict | list) for each in ended.values())


def test_the_parent_keeps_its_own_image_size(parent, tmp_path, monkeypatch):
    found = []

    def spy(*arguments, detect=model_outcome.detect):
        found.append(detect(*arguments))
        return found[-1]

    monkeypatch.setattr(model_outcome, "detect", spy)
    data = tiny_shapes(tmp_path / "new", 6, seed=1)
    train(data, tmp_path / "run", weights=parent, image_size=32, max_steps=1, device="cpu")
    evaluate(parent, data, device="cpu")
    assert any(found[0].values()) and found[0].items() <= found[1].items()


def test_a_run_finishes_though_its_parent_has_gone(parent, shapes, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "copy")
    arguments = {"config": tiny_config("fasterrcnn"), "weights": copy, "device": "cpu"}
    assert not train(shapes, tmp_path / "run", max_hours=1e-9, **arguments)["finished"]
    shutil.rmtree(copy)
    metrics = train(shapes, tmp_path / "run", **arguments)
    assert metrics["finished"] and "no longer where --weights found it" in describe(metrics)


def test_a_run_whose_time_is_up_does_not_go_on_to_score_its_parent(parent, shapes, tmp_path):
    metrics = train(shapes, tmp_path, config=CONFIG, weights=parent, max_hours=1e-9, device="cpu")
    assert metrics["finished"] and "had to stop" in metrics["parent"]["not_compared"]
