import copy

import pytest
import torch
from torch import nn

import tpu_detection
from tpu_detection.config import OptimizerConfig
from tpu_detection.ops.rewrites import tpu_rewrites
from tpu_detection.runtime.device import open_device
from tpu_detection.training.step import TrainStep

RATES = [0.0, 0.1, 1.0, 0.01, 0.05, 0.05]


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
        for index, lr in enumerate(RATES):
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
                if value.is_floating_point():
                    average[key] = value.lerp(average[key], min(0.3, (index + 1) / (index + 10)))

        torch.testing.assert_close(on_host(model.state_dict()), dict(stock.state_dict()), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(on_host(step.result.state_dict()), average, rtol=1e-4, atol=1e-4)
    assert report.compiles == (2 if device.type in ("xla", "tpu") else 0)
    assert report.fallback_count == 0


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


def test_a_step_built_from_saved_state_goes_on_alike(device):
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
