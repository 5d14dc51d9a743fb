"""A process for each chip, as TorchTPU and GPUs have: here two on the CPU, which exchange over gloo."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import tpu_detection
from tests.conformance.test_models import batch
from tests.detectors import assert_same_training, gradients_of, train_step
from tests.detrs import term_norms
from tests.families import SMALL_MODELS, with_own_draws
from tests.tiny_runs import logged_losses, output_of
from tests.training.test_slices import CONFIG, assert_trained_alike
from tpu_detection import Callback, InputError, Predictor, backend, evaluate, train
from tpu_detection.cli import main
from tpu_detection.runtime.device import PROCESSES, open_device
from tpu_detection.runtime.processes import Processes

pytestmark = pytest.mark.slow


def use_static_kernels():
    backend.STATIC_DEVICE_TYPES = {"cpu"}


@pytest.fixture
def static(monkeypatch):
    """Start two processes, which later calls share. They and this process use a TPU's kernels."""
    monkeypatch.setattr(backend, "STATIC_DEVICE_TYPES", {"cpu"})
    processes = Processes.shared("cpu", 2)
    processes.call(use_static_kernels)
    yield processes
    processes.close()


def is_running(pid):
    return Path(f"/proc/{pid}").exists()


def uneven_batch():
    """Return four images, with few objects in the second half."""
    return [first + second for first, second in zip(batch((5, 3)), batch((0, 1), 1), strict=True)]


def one_step(name):
    """Train on this process's share of the batch. The R-CNN gets batch norm in its backbone and box head."""
    device, model = open_device("cpu"), with_own_draws(SMALL_MODELS[name]())
    if name == "fasterrcnn":
        model.backbone.body["1"].insert(1, torch.nn.BatchNorm2d(8))
        model.roi_heads.box_head = torch.nn.Sequential(torch.nn.BatchNorm2d(8), model.roi_heads.box_head)
    own = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda each: each.chunk(device.chips)[device.hosts.index], model.pad(*uneven_batch())
    )
    step = train_step(model, torch.device("cpu"))
    device.seed(0)
    losses = step(*own, 0.0).losses
    return losses, gradients_of(step), dict(model.named_buffers())


def test_every_familys_losses_gradients_and_statistics_are_the_whole_batchs(static):
    pytest.importorskip("transformers")
    for name in SMALL_MODELS:
        first, second = static.call(one_step, [name] * 2)
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        expected = one_step(name)
        assert_same_training(first[:2], expected[:2], term_norms(SMALL_MODELS[name](), *uneven_batch()))
        torch.testing.assert_close(first[2], expected[2], rtol=1e-4, atol=1e-5)


class Watching(Callback):
    def __init__(self, act=lambda run: None):
        self.steps, self.act, self.lock = [], act, threading.Lock()  # A lock cannot be sent to another process.

    def on_step(self, run, result):
        self.steps.append(result.step)
        self.act(run)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_two_processes_train_score_and_predict_as_one_does(static, shapes, tmp_path, monkeypatch, caplog):
    one, two, watcher = tmp_path / "one", tmp_path / "two", Watching()
    train(shapes, one, config=CONFIG, device="cpu")
    alone = Predictor(one, device="cpu", score_threshold=0)(shapes)

    monkeypatch.setenv(PROCESSES, "2")
    caplog.clear()
    with caplog.at_level("INFO", "tpu_detection"):
        metrics = train(shapes, two, config=CONFIG, device="cpu", callbacks=[watcher])
    assert metrics["devices"] == 2 and watcher.steps == [1, 2, 3, 4] and caplog.text.count("on 2 cpu chips") == 1
    assert_trained_alike(two, one)
    assert evaluate(two, shapes, device="cpu")["box_ap"] == pytest.approx(metrics["box_ap"], abs=0.01)
    shared = Predictor(one, device="cpu", score_threshold=0)(shapes)
    assert [each.path for each in shared] == [each.path for each in alone] and len(shared) == 9
    for ours, theirs in zip(shared, alone, strict=True):
        assert ours.scores == pytest.approx(theirs.scores, abs=1e-5) and len(ours.scores)


def test_a_signal_saves_a_death_ends_all_and_the_same_call_goes_on(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv(PROCESSES, "2")
    config, pids = CONFIG.updated(train={"max_steps": 40, "epochs": 40, "eval_every": 40}), []

    def run(act):
        processes, watcher = Processes.shared("cpu", 2), Watching(act)
        pids[:] = [child.pid for child in processes._children]
        try:
            return train(shapes, tmp_path, config=config, device="cpu", callbacks=[watcher]), watcher
        finally:
            processes.close()

    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        run(lambda run: run.step == 1 and signal.raise_signal(signal.SIGTERM))
    saved = len(logged_losses(tmp_path))
    assert 1 <= saved < 5 and not any(map(is_running, pids))
    with pytest.raises(InputError, match="chip 1 was killed by SIGKILL"):
        run(lambda run: run.step == saved + 1 and os.kill(pids[1], signal.SIGKILL))
    assert not any(map(is_running, pids))
    with pytest.raises(ZeroDivisionError):
        run(lambda run: 1 / 0)
    metrics, watcher = run(lambda run: run.request_stop())
    assert metrics["stopped_early"] and metrics["resumed_from_step"] > saved
    assert watcher.steps == list(range(1, metrics["steps"] + 1))


def test_a_passed_model_gets_the_weights_and_a_small_batch_takes_fewer(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv(PROCESSES, "3")
    model = SMALL_MODELS["retinanet"](4)
    before = model.head.classification_head.cls_logits.weight.clone()
    assert train(shapes, tmp_path, model=model, batch_size=2, max_steps=2, device="cpu")["devices"] == 2
    assert not torch.equal(model.head.classification_head.cls_logits.weight, before)
    assert not tpu_detection.runtime.processes._open


def test_the_commands_join_a_job_that_torchrun_started(shapes, tmp_path):
    def torchrun(*words):
        launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "tpu_detection", *map(str, words)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        return output_of(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))

    (config := tmp_path / "config.yaml").write_text(CONFIG.to_yaml())
    flags = ["train", "--data", shapes, "--config", config, "--device", "cpu", "--out"]
    torchrun(*flags, tmp_path / "two")
    assert main([*map(str, flags), str(tmp_path / "one")]) == 0
    assert_trained_alike(tmp_path / "two", tmp_path / "one")
    metrics = json.loads((tmp_path / "two" / "metrics.json").read_text())
    printed = torchrun("evaluate", "--checkpoint", tmp_path / "two", "--data", shapes, "--json", "--device", "cpu")
    assert metrics["devices"] == 2 and json.loads(printed.splitlines()[-1])["box_ap"] == metrics["box_ap"]
