import re

import pytest
import torch

import tpu_detection
from tests.tiny_runs import in_new_process, output_of
from tpu_detection.backend import fetch
from tpu_detection.ops import deformable_attention
from tpu_detection.runtime.device import open_device
from tpu_detection.runtime.program import Program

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


def backward_through(layers, name, how):
    """Run both passes of a stack whose every layer has 8 MiB of dense weights, as one program."""

    def stack(values, locations, weights):
        for _ in range(int(layers)):
            mixed = deformable_attention(values, [(64, 64)], locations, weights, [2])
            locations = mixed.view(locations.shape).sigmoid()
        return locations.sum()

    def gradients(*arguments):
        arguments = [each.detach().requires_grad_() for each in arguments]
        return torch.autograd.grad(forward(*arguments), arguments)

    device, arguments = open_device(name).torch, map(torch.rand, [(1, 4096, 2, 4), (1, 256, 2, 2, 2), (1, 256, 2, 2)])
    if how == "compiled":
        forward = torch.compile(stack, fullgraph=True, backend="tpu" if name == "tpu" else "aot_eager")
        fetch(gradients(*(each.to(device) for each in arguments)))
    else:
        forward = stack
        fetch(Program(gradients, [], device)(*arguments))


@pytest.mark.parametrize("how", ["traced", pytest.param("compiled", marks=pytest.mark.slow)])
def test_memory_does_not_grow_with_the_layers(chip, how, tmp_path):
    def peak(layers):
        flags = f"--xla_dump_to={tmp_path}/{layers} --xla_dump_hlo_as_text --xla_backend_optimization_level=0"
        output_of(in_new_process(backward_through, layers, chip.type, how, XLA_FLAGS=flags))
        reports = "".join(each.read_text() for each in tmp_path.glob(f"{layers}/*buffer-assignment.txt"))
        return max(map(int, re.findall(r"Total bytes used: (\d+)", reports)))

    assert peak(4) - peak(1) < 4 * 2**20
