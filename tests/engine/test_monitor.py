import math

import pytest

from tpu_detection.engine.monitor import LossMonitor, StepMonitor
from tpu_detection.errors import InputError
from tpu_detection.runtime.audit import Fallback, StepRecord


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


def test_a_lone_bad_step_is_counted_and_kept_out_of_the_log():
    rows = []
    monitor = LossMonitor(3, rows.append)
    for step, loss in enumerate([2.0, math.nan, 1.0], 1):
        monitor.add(step, 0.1, {"loss_mask": loss, "loss_box_reg": 1.0})
    assert [(row["step"], row["loss"]) for row in rows] == [(1, 3.0), (3, 2.0)]
    assert monitor.nonfinite_steps == 1


@pytest.mark.parametrize("loss", [math.nan, math.inf, 1e20])
def test_a_series_of_bad_steps_stops_the_run(loss):
    monitor = LossMonitor(100, lambda row: None)
    with pytest.raises(InputError, match=r"diverged by step 10: loss_mask is .*optimizer\.lr"):
        for step in range(1, 101):
            monitor.add(step, 0.1, {"loss_mask": loss, "loss_box_reg": 1.0})
