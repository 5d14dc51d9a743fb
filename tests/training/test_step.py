import copy

import pytest
import torch
from torch import nn

import tpu_detection
from tpu_detection.config import OptimizerConfig
from tpu_detection.ops.rewrites import tpu_rewrites
from tpu_detection.runtime.device import open_device
from tpu_detection.training.step import TrainStep

LEARNING_RATES = [0.0, 0.1, 1.0, 0.01, 0.05, 0.05]


class Regression(nn.Sequential):
    backbone_parameters = tpu_detection.Detector.backbone_parameters
    rate_scale = tpu_detection.Detector.rate_scale

    def forward(self, inputs, targets):
        with tpu_rewrites(inputs.device):
            return {"loss": (super().forward(inputs) - targets).square().mean()}


def regression():
    torch.manual_seed(0)
    return Regression(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 1))


def on_host(state):
    return {key: value.cpu().clone() for key, value in state.items()}


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_steps_equal_torchs_and_skip_a_nan(device, name, micro_batches):
    model = regression()
    stock, average = copy.deepcopy(model), on_host(model.state_dict())
    make = {"sgd": lambda *a, **k: torch.optim.SGD(*a, momentum=0.9, **k), "adamw": torch.optim.AdamW}[name]
    optimizer = make(stock.parameters(), weight_decay=0.01)
    settings = OptimizerConfig(name=name, weight_decay=0.01, clip_norm=1.0, ema=0.3)
    with tpu_detection.audit(lines=False) as report:
        step = TrainStep(model, open_device(device.type, "fp32"), settings, micro_batches)
        for index, lr in enumerate(LEARNING_RATES):
            parts = [(torch.randn(5 + index % 2, 3), torch.randn(5 + index % 2, 1)) for _ in range(micro_batches)]
            for number, (inputs, targets) in enumerate(parts, 1):
                spoilt = step(inputs * (torch.nan if number == 1 else 1), targets, lr, last=number == len(parts))
            assert spoilt.gradient_norm.cpu().isnan()

            optimizer.zero_grad()
            for number, part in enumerate(parts, 1):
                outcome, expected = step(*part, lr, last=number == len(parts)), stock(*part)["loss"]
                (expected / micro_batches).backward()
                torch.testing.assert_close(outcome.losses.cpu()[0], expected.detach(), rtol=1e-4, atol=1e-5)
            norm = nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
            torch.testing.assert_close(outcome.gradient_norm.cpu(), norm, rtol=1e-4, atol=1e-5)
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            for key, value in stock.state_dict().items():
                decay = min(0.3, (index + 1) / (index + 10))
                average[key] = value.lerp(average[key], decay) if value.is_floating_point() else value

        torch.testing.assert_close(on_host(model.state_dict()), dict(stock.state_dict()), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(on_host(step.result.state_dict()), average, rtol=1e-4, atol=1e-4)
    assert report.compiles == (2 if device.type in ("xla", "tpu") else 0)
    assert report.fallback_count == 0


class Counting(Regression):
    """It changes its own state in each way that users do."""

    def __init__(self):
        super().__init__(nn.Linear(3, 1))
        for name in ("in_place", "through_data", "assigned"):
            self.register_buffer(name, torch.zeros(3))
        self.register_buffer("calls", torch.tensor(0), persistent=False)
        self.register_buffer("least", torch.full((3,), torch.inf))
        self.register_buffer("mask", torch.tensor([-torch.inf, 0]).expand(2, 2))
        self.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, inputs, targets):
        seen = inputs.sum(0)
        for each in (self.in_place, self.through_data.data, self.frozen):
            each.add_(seen)
        self.calls += 1
        self.assigned, self.least = self.assigned + seen, self.least.minimum(seen)
        return super().forward(inputs, targets)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_models_own_state_reaches_the_average_and_a_skipped_step_undoes_it(device, micro_batches):
    step = TrainStep(Counting(), open_device(device.type, "fp32"), OptimizerConfig(ema=0.9), micro_batches)
    for last_value in (1, torch.nan, 1, 1):
        for number in range(1, micro_batches + 1):
            last = number == micro_batches
            step(torch.full((1, 3), float(last_value if last else 1)), torch.ones(1, 1), 0.1, last=last)
    expected = dict.fromkeys(("in_place", "through_data", "assigned", "frozen"), [3 * micro_batches] * 3)
    expected |= {"calls": 3 * micro_batches, "least": [1] * 3, "mask": [[-torch.inf, 0]] * 2}
    for model in (step.model, step.result):
        assert {name: getattr(model, name).cpu().tolist() for name in expected} == expected
    assert step.constants == {"least", "mask"}


def test_a_buffer_that_changes_its_shape_is_refused():
    model = Counting()
    model.assigned = torch.zeros(1)
    with pytest.raises(tpu_detection.InputError, match="buffer assigned another shape"):
        TrainStep(model, open_device("cpu"), OptimizerConfig())(torch.ones(1, 3), torch.ones(1, 1), 0.1)


def test_zero_turns_clipping_and_the_ema_off():
    model, batch = regression(), (torch.randn(5, 3), torch.randn(5, 1))
    plain, zero = (
        TrainStep(copy.deepcopy(model), open_device("cpu"), OptimizerConfig(clip_norm=off, ema=off))
        for off in (None, 0)
    )
    for step in (plain, zero):
        step(*batch, 0.1)
    torch.testing.assert_close(zero.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert zero.result is zero.model


def test_a_step_built_from_saved_state_continues_identically(device):
    settings, opened = OptimizerConfig(name="adamw", ema=0.9), open_device(device.type, "fp32")
    first, batch = TrainStep(regression(), opened, settings), (torch.randn(5, 3), torch.randn(5, 1))
    first(*batch, 0.1)
    model = regression()
    model.load_state_dict(on_host(first.result.state_dict()))
    second = TrainStep(model, opened, settings, saved=on_host(first.training_state()))
    for step in (first, second):
        step(*batch, 0.1)
    ends = [on_host(step.result.state_dict() | step.training_state()) for step in (first, second)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)
