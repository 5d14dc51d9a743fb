import pytest
import torch
import torch.nn.functional as F

from tests.tiny_runs import in_new_process, output_of
from tpu_detection.runtime.device import open_device

static_calls = pytest.importorskip("tpu_detection.models.detr.layers").static_calls


def run_residual_path():
    device = open_device("xla").torch
    states, weight = torch.rand(6, 16).to(device), torch.rand(16, 16).to(device)
    with static_calls(device):
        for _ in range(8):
            states = F.layer_norm(states + states @ weight, [16])
    states.cpu()


def test_no_kernel_of_the_cpu_backend_repeats_the_earlier_layers(xla, tmp_path):
    output_of(in_new_process(run_residual_path, XLA_FLAGS=f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"))
    (program,) = tmp_path.glob("*cpu_after_optimizations.txt")
    kernels = [each for each in program.read_text().split("\n\n") if each.startswith("%fused")]
    assert max(each.count(" parameter(") for each in kernels) < 10
