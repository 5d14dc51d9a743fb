import json
import logging

import pytest
import torch

from tests.tiny_runs import tiny_config
from tpu_detection import Callback, InputError, load, train
from tpu_detection.core.thresholds import Thresholds
from tpu_detection.training import artifacts
from tpu_detection.training.artifacts import Outputs

CONFIG = tiny_config("fasterrcnn", train={"epochs": 6, "max_steps": None})
"""Three steps an epoch."""


class Diary(Callback):
    def __init__(self, act=lambda run: None):
        self.events, self.seen, self.act = [], 0, act

    def on_start(self, run):
        self.events.append(("start", run.step))

    def on_step(self, run, result):
        self.seen += 1
        assert result.step == run.step == self.seen and result.losses["loss_classifier"] > 0
        self.act(run)

    def on_checkpoint(self, run, folder):
        self.events.append(("checkpoint", int(folder.rpartition("-")[2])))

    def on_evaluation(self, run, scores):
        self.events.append(("box_ap" in scores and "evaluation", run.step))

    def on_end(self, run, metrics):
        self.events.append(("end", metrics["finished"]))

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_a_callback_survives_a_resume_and_ends_the_run(shapes, tmp_path):
    def run(callback, **arguments):
        return train(shapes, tmp_path, config=CONFIG, device="cpu", callbacks=[callback], **arguments)

    run(first := Diary(), max_hours=1e-9)
    assert first.events == [("start", 0), ("checkpoint", 1), ("end", False)]
    metrics = run(second := Diary(lambda run: run.step == 4 and run.request_stop()))
    # The device was one step ahead.
    ending = [("checkpoint", 5), ("evaluation", 5), ("end", True)]
    assert second.events == [("start", 1), ("checkpoint", 3), ("evaluation", 3), *ending]
    assert (metrics["steps"], metrics["stopped_early"]) == (5, True) and (tmp_path / "report.html").exists()
    assert run(third := Diary()) == metrics and not third.events
    (tmp_path / "metrics.json").unlink()  # As if killed before the end.
    assert run(Diary())["steps"] == 5


def test_a_failing_callback_costs_no_step(shapes, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(shapes, tmp_path, config=CONFIG, device="cpu", callbacks=[Diary(lambda run: 1 / (run.step - 1))])
    assert load(tmp_path).trained_checkpoint.endswith("step-00000002")


def test_what_is_no_callback_or_cannot_be_saved_is_refused_before_a_step(shapes, tmp_path):
    with pytest.raises(InputError, match="Pass instances"):
        train(shapes, tmp_path, config=CONFIG, device="cpu", callbacks=[Diary])
    diary = Diary()
    diary.seen = torch.zeros(1)
    with pytest.raises(InputError, match=r"Diary\.state_dict cannot be saved"):
        train(shapes, tmp_path, config=CONFIG, device="cpu", callbacks=[diary])
    assert diary.events == [("start", 0), ("end", False)]


def test_patience_stops_the_run_across_a_resume_and_best_names_its_peak(shapes, tmp_path, monkeypatch, caplog):
    def scripted(self, *arguments, score=Outputs.score):
        return score(self, *arguments) | {"box_ap": {3: 10.0, 6: 30.0, 9: 20.0, 12: 25.0}[self._progress.step]}

    def by_step(*arguments, assess=artifacts.assess, **options):
        evaluation = assess(*arguments, **options)
        evaluation.thresholds = Thresholds(next(steps) / 100)
        return evaluation

    steps = iter([3, 6, 9, 12])
    monkeypatch.setattr(artifacts, "assess", by_step)
    monkeypatch.setattr(Outputs, "score", scripted)
    arguments = {"config": CONFIG.updated(checkpoint={"keep": 1}), "device": "cpu", "patience": 2}
    with pytest.raises(ZeroDivisionError):
        train(shapes, tmp_path, callbacks=[Diary(lambda run: 1 / (run.step - 10))], **arguments)
    metrics = train(shapes, tmp_path, **arguments)
    assert [metrics[key] for key in ("steps", "best_step", "stopped_early")] == [12, 6, True]
    rows = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if "box_ap" in row] == [3, 6, 9, 12]
    assert "best: step 6" in (tmp_path / "report.html").read_text()
    with caplog.at_level(logging.INFO, "tpu_detection"):
        assert load(tmp_path / "best").trained_checkpoint.endswith("step-00000006")
    assert "Loaded step 6" in caplog.text
    stored = [load(place).trained_thresholds["overall"] for place in (tmp_path / "best", tmp_path)]
    assert stored == [0.06, 0.12] and metrics["thresholds"]["overall"] == 0.12
    with pytest.raises(InputError, match=r"no checkpoint of step 9.*\[6, 12\]"):
        load(tmp_path / "checkpoints" / "step-9")
