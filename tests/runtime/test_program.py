import copy

import pytest
import torch
from torch import nn

import tpu_detection
from tpu_detection.engine.step import TrainStep
from tpu_detection.ops.rewrites import xla_rewrites
from tpu_detection.runtime.device import open_device
from tpu_detection.runtime.program import Program


class Regression(nn.Sequential):
    def forward(self, inputs, targets):
        with xla_rewrites(self, inputs.device):
            return {"loss": (super().forward(inputs) - targets).square().mean()}


def test_steps_equal_torchs_sgd_and_skip_a_nan(device):
    torch.manual_seed(0)
    model = Regression(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    stock = copy.deepcopy(model)
    optimizer = torch.optim.SGD(stock.parameters(), momentum=0.9, weight_decay=0.01)
    with tpu_detection.audit(lines=False) as report:
        step = TrainStep(model, open_device(device.type), momentum=0.9, weight_decay=0.01, clip_norm=1.0)
        for index, lr in enumerate([0.0, 0.1, 1.0, 0.01, 0.05, 0.05]):
            inputs, targets = torch.randn(5 + index % 2, 3), torch.randn(5 + index % 2, 1)
            assert step(inputs * torch.nan, targets, lr).cpu().isnan().all()
            loss = step(inputs, targets, lr).cpu()

            optimizer.zero_grad()
            expected = stock(inputs, targets)["loss"]
            expected.backward()
            nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            torch.testing.assert_close(loss[0], expected.detach())
        torch.testing.assert_close({key: x.cpu() for key, x in model.state_dict().items()}, dict(stock.state_dict()))
    assert report.compiles == (2 if device.type == "xla" else 0)


def test_a_graph_is_traced_once_and_sees_new_state(xla):
    weight, traces = torch.ones(3).to(xla), []
    program = Program(lambda x: traces.append(1) or {"y": x * weight}, [weight], xla)
    assert program(torch.full((3,), 2.0))["y"].cpu().tolist() == [2.0] * 3
    weight.copy_(torch.full((3,), 5.0))
    assert program(torch.full((3,), 3.0))["y"].cpu().tolist() == [15.0] * 3
    assert len(traces) == 1


@pytest.mark.parametrize(
    "reader", [lambda x: x.cpu().sum().item(), lambda x: x.sum().item(), lambda x: x.nonzero().sum()]
)
def test_a_function_that_leaves_the_device_is_never_replayed(xla, reader):
    program = Program(lambda x: x * reader(x), [], xla)
    for values in (torch.tensor([2.0, 0, 3]), torch.tensor([0, 4.0, 3])):
        assert torch.equal(program(values).cpu(), values * reader(values))
