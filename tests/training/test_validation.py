"""A run's own scores are those that `evaluate` gives its checkpoint."""

import json

from tests.tiny_runs import tiny_config
from tpu_detection import evaluate, train
from tpu_detection.runtime import device


def test_a_run_that_chose_bf16_itself_detects_as_evaluate_does(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "_cpu_has_bf16", lambda: True)
    config = tiny_config("fasterrcnn", train={"max_steps": 1})
    assert train(shapes, tmp_path / "run", config=config, device="cpu")["precision"] == "bf16"
    evaluate(tmp_path / "run", shapes, device="cpu", save_results=tmp_path / "again.json")
    own, again = (json.loads((tmp_path / name).read_text()) for name in ("run/results.json", "again.json"))
    assert own and own == again
