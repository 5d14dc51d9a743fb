import pytest
import torch

import tpu_detection
from tpu_detection.backend import fetch
from tpu_detection.ops import deformable_attention

SIZES, POINTS = [(8, 16), (5, 3), (1, 1)], [3, 6, 2]


def inputs():
    """Some points lie off the maps, and those of the first query on the cells' centres and edges."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, 144, 4, 8, generator=generator)
    locations = torch.rand(2, 20, 4, 11, 2, generator=generator) * 1.6 - 0.3
    locations[:, 0, :, :3] = torch.randint(-2, 35, (2, 4, 3, 2), generator=generator) / 32
    locations[:, 1] *= 1e6
    return values, locations, torch.rand(2, 20, 4, 11, generator=generator)


def with_gradients(function, device):
    arguments = [each.to(device).requires_grad_() for each in inputs()]
    output = function(*arguments)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(device)
    return [each.cpu() for each in fetch([output.detach(), *torch.autograd.grad(output, arguments, upstream)])]


def test_values_and_gradients_are_those_of_transformers(device):
    reference = pytest.importorskip("transformers.models.d_fine.modeling_d_fine").multi_scale_deformable_attention_v2
    expected = with_gradients(lambda values, *rest: reference(values, SIZES, *rest, POINTS), "cpu")
    with tpu_detection.audit(lines=False) as report:
        found = with_gradients(lambda values, *rest: deformable_attention(values, SIZES, *rest, POINTS), device)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-5)
    assert report.fallback_count == 0


def test_sizes_that_do_not_fit_are_named():
    values, locations, weights = inputs()
    with pytest.raises(tpu_detection.InputError, match=r"do not fit the sizes \[\(8, 16\), \(5, 3\)\]"):
        deformable_attention(values, SIZES[:2], locations, weights, [5, 6])
