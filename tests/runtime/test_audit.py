import sys

import torch

import tpu_detection
from tpu_detection.backend import mark_step


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def test_a_recompile_is_attributed_to_the_input_that_changed(xla):
    mark_step(xla)
    with tpu_detection.audit() as report:
        for length in (1237, 1237, 1238):
            steady = torch.ones(2).to(xla)
            values, line = torch.ones(length).to(xla), here()
            (values.sum() + steady).sum().item()
            report.step()
    assert [(step.compiles, step.executions) for step in report.steps] == [(1, 1), (0, 1), (1, 1)]
    assert (report.compiles, report.fallback_count) == (2, 0)
    (change,) = report.steps[2].changed_inputs
    assert line in change and "from float32[1237] to float32[1238]" in change
    assert change in str(report) and "step 1: 1 compile, 1 execution\nstep 2: 0 compiles" in str(report)


def test_a_fallback_is_attributed_to_the_users_line(xla):
    values = torch.rand(1, 1, 4, 4).to(xla).requires_grad_()
    with tpu_detection.audit() as report:
        _, forward_line = values[values > 0.5], here()
        larger = torch.nn.functional.interpolate(values, scale_factor=2)
        _, backward_line = larger.sum().backward(), here()
    callers = {fallback.op: fallback.caller for fallback in report.steps[0].fallbacks}
    assert callers == {"aten::nonzero": forward_line, "aten::upsample_nearest2d_backward": backward_line}


def test_off_xla_every_count_is_zero():
    with tpu_detection.audit() as report:
        torch.ones(3).nonzero().to("cpu")
    assert str(report) == "step 1: 0 compiles, 0 executions"
