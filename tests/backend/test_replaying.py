import itertools
import random

import numpy as np
import pytest
import torch

from tpu_detection.backend.xla import private
from tpu_detection.runtime.program import Program


def test_a_graph_is_replayed_and_sees_new_state(chip):
    weight, traces = torch.ones(3).to(chip), []
    program = Program(lambda x: traces.append(1) or {"y": x * weight}, [weight], chip)
    assert program(torch.full((3,), 2.0))["y"].cpu().tolist() == [2.0] * 3
    for value in range(3, 33):
        weight.copy_(torch.full((3,), 5.0 * value))
        assert program(torch.full((3,), 3.0))["y"].cpu().tolist() == [15.0 * value] * 3
    assert len(traces) == 5  # Calls 1, 2, 4, 8 and 16.


@pytest.mark.parametrize(
    "reader", [lambda x: x.cpu().sum().item(), lambda x: x.sum().item(), lambda x: x.nonzero().sum()]
)
def test_a_function_that_leaves_the_device_is_never_replayed(chip, reader):
    program = Program(lambda x: x * reader(x), [], chip)
    for values in (torch.tensor([2.0, 0, 3]), torch.tensor([0, 4.0, 3])):
        assert torch.equal(program(values).cpu(), values * reader(values))


def private_generator():
    generator = torch.Generator().manual_seed(0)
    return lambda: torch.rand(3, generator=generator)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: lambda: torch.rand(3), "torch's generator"),
        (lambda: lambda: torch.full((3,), 3.0 if random.random() < 0.2 else 2.0), "Python's random"),
        (lambda: lambda: torch.tensor(np.random.rand(3)).float(), "numpy.random"),
        (private_generator, "a Python value that changes"),
        (lambda: lambda count=itertools.count(2): torch.full((3,), float(next(count))), "a Python value"),
    ],
)
def test_values_from_the_host_are_never_frozen(chip, caplog, make, named):
    draw, drawn = make(), []
    program = Program(lambda x: drawn.append(draw()) or x + drawn[-1].to(chip), [], chip)
    found = [program(torch.zeros(3)).cpu() for _ in range(7)]
    assert torch.equal(torch.stack(found), torch.stack(drawn))
    assert caplog.text.count("traced anew") == 1 and named in caplog.text


class Counting(torch.nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.calls, self.stride, self.scale = 0, stride, 2.0

    def forward(self, x):
        self.calls += self.stride
        return x * (self.scale if self.calls < 5 else 7.0)


def test_a_counter_in_a_module_keeps_counting(chip, caplog):
    model = torch.nn.Sequential(Counting(1))
    program = Program(model, [], chip, model)
    assert [program(torch.ones(1)).cpu().item() for _ in range(7)] == [2] * 4 + [7] * 3
    assert "changes the attribute model.0.calls" in caplog.text


def test_a_setting_that_changes_between_calls_takes_effect(chip, caplog):
    model = Counting(0)
    program, found = Program(model, [], chip, model), []
    for model.scale in (2.0, 2.0, 3.0, 3.0, 3.0, 3.0, 4.0):
        found.append(program(torch.ones(1)).cpu().item())
    assert found == [2, 2, 3, 3, 3, 3, 4] and not caplog.text


@pytest.mark.parametrize("cause", ["switch", "version"])
def test_without_replays_a_step_is_traced_every_time(xla, cause, monkeypatch, recwarn):
    if cause == "switch":
        monkeypatch.setenv("TPU_DETECTION_REPLAY", "0")
    else:
        monkeypatch.delattr("torch_xla._XLAC._run_cached_graph")
        monkeypatch.setattr(private, "missing_for_replay", private.missing_for_replay.__wrapped__)
    total, traces = torch.zeros(2).to(xla), []
    program = Program(lambda step: traces.append(1) or total.add_(step) * 2, [total], xla)
    assert [program(torch.ones(2)).cpu().tolist() for _ in range(3)] == [[2, 2], [4, 4], [6, 6]] and len(traces) == 3
    assert any("_run_cached_graph" in str(each.message) for each in recwarn) == (cause == "version")
