import pytest
import torch

from tpu_detection.runtime.program import Program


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
