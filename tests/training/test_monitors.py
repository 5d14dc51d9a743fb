import math

import pytest

from tests.tiny_runs import tiny_config
from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint import Progress
from tpu_detection.runtime.audit import Fallback, StepRecord
from tpu_detection.training.callbacks import RunView, StepResult
from tpu_detection.training.monitors import StepMonitor, StepTimer, count_step
from tpu_detection.training.standard_callbacks import RunLog, SpeedReport


def record(compiles=0, fallbacks=()):
    return StepRecord(1, compiles, 1, fallbacks, ())


def test_step_seconds_is_the_median_steady_step(caplog):
    monitor = StepMonitor()
    steps = [("wide", 60, 1), ("wide", 1, 0), ("tall", 50, 1), ("tall", 2, 0), ("wide", 9, 0)]
    for step, (shape, seconds, compiles) in enumerate(steps, 1):
        monitor.add(step, shape, seconds, record(compiles), overlapped=step > 1)
    assert monitor.step_seconds == 2
    assert caplog.text == ""


def test_a_steady_compile_and_a_fallback_each_warn_once(caplog):
    monitor = StepMonitor()
    for step in (1, 2, 3):
        monitor.add(step, "wide", 1, record(1, (Fallback("aten::nonzero", 1, "here"),)), overlapped=True)
    fallback, compiled = caplog.messages
    assert "Step 1 fell back" in fallback and "aten::nonzero" in fallback
    assert "Step 2 compiled again" in compiled


def test_two_reads_in_a_row_give_the_same_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    timer = StepTimer()
    for _ in range(30):
        timer.count_step()
        now[0] += 2
        assert timer.seconds() == timer.seconds() == 2


def result(step, loss=1.0, norm=1.0, waiting=0.0):
    return StepResult(step, 0.1, {"loss_mask": loss, "loss_box_reg": 1.0}, norm, 0.5, waiting)


def view(total_steps):
    return RunView("run", tiny_config(train={"batch_size": 8}), ["a"], total_steps, Progress())


def test_a_lone_bad_step_is_counted_and_kept_out_of_the_log():
    rows, progress = [], Progress()
    log = RunLog(rows.append)
    for each in (result(1, 2.0, waiting=0.25), result(2, math.nan), result(3, norm=math.inf), result(4)):
        count_step(progress, each, 4)
        log.on_step(view(4), each)
    logged = [(row.step, row.loss, row.images_per_second, row.waiting_share) for row in rows]
    assert logged == [(1, 3.0, 16, 0.5), (4, 2.0, 16, 0)]
    assert progress.nonfinite_steps == 2


@pytest.mark.parametrize(
    ("loss", "norm", "cause"),
    [(math.nan, 1, "loss_mask is nan"), (1e20, 1, "loss_mask is 1e"), (1, math.inf, "the gradient is not finite")],
)
def test_a_series_of_bad_steps_stops_the_run(loss, norm, cause):
    progress = Progress()
    with pytest.raises(InputError, match=rf"diverged by step 10: {cause}.*optimizer\.lr"):
        for step in range(1, 101):
            count_step(progress, result(step, loss, norm), 100)


@pytest.mark.parametrize(
    ("waiting", "warnings", "steps", "time"), [(0.01, 0, 36_000, "5.0 hours"), (0.3, 1, 200, "2 minutes")]
)
def test_throughput_and_waiting_for_input_are_each_reported_once(caplog, waiting, warnings, steps, time):
    caplog.set_level("INFO", "tpu_detection")
    report, run = SpeedReport(), view(steps)
    for step in range(200):
        report.on_step(run, result(step, waiting=waiting))
    assert caplog.text.count("60% of their time waiting for input") == len(caplog.messages) - 1 == warnings
    assert f"16 images per second. At that throughput training takes about {time}" in caplog.messages[0]
