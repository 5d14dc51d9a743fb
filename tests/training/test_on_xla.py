"""Resuming, the compile cache and the profiler, on XLA."""

import signal
from pathlib import Path

import pytest
import torch

from tests.tiny_runs import in_new_process, output_of, saved_tensors, signal_at_step, tiny_config
from tpu_detection import train
from tpu_detection.runtime import program_cache
from tpu_detection.runtime.audit import audit
from tpu_detection.runtime.device import open_device
from tpu_detection.storage.location import Location
from tpu_detection.training import loop, schedule

CONFIG = tiny_config(
    data={"canvases": [(64, 96)]},
    train={"epochs": 4, "max_steps": 12, "eval_every": 4, "precision": "bf16"},
    optimizer={"ema": 0.9},
)


def test_a_resumed_run_ends_with_the_very_weights_and_can_be_profiled(xla, shapes, tmp_path, monkeypatch):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    checks = []

    def audited(*arguments, check=loop.training_outcome):
        with audit(lines=False) as report:
            outcome = check(*arguments)
        checks.append((len(outcome.truth.records), report.compiles))
        return outcome

    monkeypatch.setattr(loop, "training_outcome", audited)
    metrics = train(shapes, whole, config=CONFIG, device="xla", profile=True)
    assert checks == [(6, 0)]
    assert (metrics["compiles"], metrics["fallbacks"], metrics["nonfinite_steps"]) == (2, 0, 0)
    (trace,) = whole.glob("profile/plugins/profile/*/*.xplane.pb")
    assert b"ExecuteComputation" in trace.read_bytes()

    monkeypatch.setattr(schedule, "learning_rate", signal_at_step(5, lambda: signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        train(shapes, parts, config=CONFIG, device="xla")
    assert train(shapes, parts, config=CONFIG, device="xla")["resumed_from_step"] == 5
    torch.testing.assert_close(saved_tensors(parts, 12), saved_tensors(whole, 12), rtol=0, atol=0)


def test_a_profile_off_xla_and_a_run_too_short_for_one(shapes, tmp_path, caplog):
    train(shapes, tmp_path / "long", config=CONFIG, device="cpu", precision="fp32", profile=True)
    assert b"aten::conv2d" in next(tmp_path.glob("long/profile/*.json")).read_bytes()
    train(shapes, tmp_path / "short", config=tiny_config(), device="cpu", profile=True)
    assert "No profile was saved" in caplog.text


def train_with_a_cache(data, out, expected):
    """Train one step with the compile cache. The CPU backend writes and finds programs, but only a TPU loads them."""
    open_device("xla").front_end.keep_programs()
    train(data, out, config=CONFIG, device="xla", max_hours=1e-9)
    from torch_xla.debug import metrics

    assert bool(metrics.metric_data("PersistentCacheLoad")) == (expected == "found")
    assert len(list(Path(out).glob("compiled-programs-0/*"))) == 1


@pytest.mark.slow
def test_a_new_process_finds_the_stopped_runs_program(xla, shapes, tmp_path):
    for expected in ("absent", "found"):
        output_of(in_new_process(train_with_a_cache, shapes, tmp_path, expected))


def test_a_damaged_stale_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch, caplog):
    def on_a_new_vm(name, folder=tmp_path / "run"):
        (tmp_path / name).mkdir()
        programs = program_cache.StoredPrograms(Location.of(folder), tmp_path / name)
        programs.restore()
        return programs, {path.name: path.read_text() for path in (tmp_path / name).iterdir()}

    programs, _ = on_a_new_vm("first")
    for key in ("12", "34"):
        (tmp_path / "first" / key).write_text(f"program {key}")
    programs.store()
    next(tmp_path.glob("run/34.*")).write_text("progr")
    assert on_a_new_vm("second")[1] == {"12": "program 12"}
    monkeypatch.setattr(program_cache, "version_of", lambda _: "newer")
    assert on_a_new_vm("third")[1] == {} and not list(tmp_path.glob("run/*"))

    programs, _ = on_a_new_vm("fourth", tmp_path / "first" / "12" / "below-a-file")
    (tmp_path / "fourth" / "56").write_text("program")
    programs.store()
    assert "cannot be kept" in caplog.text
