import torch
import torch.nn.functional as F

from tpu_detection.backend import is_static
from tpu_detection.core.step_parts import step_part
from tpu_detection.runtime.offline.matmuls import count_matmuls, without_values


def test_only_what_the_result_needs_is_counted_and_nothing_takes_memory():
    def function():
        rows, weight = torch.empty(10**12, 3), torch.empty(3, 5)
        unused, result = rows @ weight, torch.empty(2, 10**12, 5)
        result[0] = rows @ weight
        return result + torch.zeros_like(unused)

    with without_values():
        assert is_static(torch.device("cpu"))
        assert count_matmuls(function)[0] == {"other": 15 * 10**12}
    assert not is_static(torch.device("cpu"))


def test_a_gradient_counts_for_the_stage_of_its_forward_pass():
    first, second = (torch.zeros(shape, requires_grad=True) for shape in [(4, 3, 3, 3), (6, 4, 3, 3)])

    def function():
        with step_part("backbone"):
            maps = F.conv2d(torch.empty(1, 3, 8, 8), first, padding=1)
        with step_part("heads"):
            loss = F.conv2d(maps, second, stride=2, padding=1).sum()
        return loss, torch.autograd.grad(loss, [first, second])

    with without_values():  # The images need no gradient.
        assert count_matmuls(function)[0] == {"backbone": 2 * 64 * first.numel(), "heads": 3 * 16 * second.numel()}
