"""A step's result depends only on its weights, batch and seed, on XLA's CPU backend too."""

import subprocess
import sys

import pytest
import torch
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from tests.detectors import CHANNELS, drawn, tiny_model
from tests.tiny_runs import in_new_process, output_of
from tpu_detection.config import OptimizerConfig
from tpu_detection.runtime.device import open_device
from tpu_detection.training.step import TrainStep

pytest.importorskip("torch_xla")


def repeat_steps(starter):
    """Three sets of weights take turns. The box head is wide enough for XLA to hand its matmuls to XNNPACK."""
    if starter == "user":
        import torch_xla

        torch.zeros(1).to(torch_xla.device())
    device = open_device("xla")
    heads = {"box_head": TwoMLPHead(CHANNELS * 49, 1024), "box_predictor": FastRCNNPredictor(1024, 3)}
    model = tiny_model("box", min_size=64, max_size=64, box_batch_size_per_image=64, **heads)
    del model.rpn.fg_bg_sampler.draw_keys
    model.backbone.body.requires_grad_(False)
    batch, weights = model.pad(*drawn([(64, 64)] * 2, (2, 3))), torch.randn(3, 1024, 1024) / 20
    step, first = TrainStep(model, device, OptimizerConfig(momentum=0, weight_decay=0)), {}
    for run in range(300):
        model.roi_heads.box_head.fc7.weight.data = weights[run % 3].to(device.torch)
        device.seed(0)
        step(*batch, 0.0)
        gradient = torch.cat([each.cpu().flatten() for key, each in step.optimizer.state.items() if key != "updates"])
        assert torch.equal(gradient, first.setdefault(run % 3, gradient)), f"run {run} differs"
    assert not any(torch.equal(first[each], first[each - 1]) for each in (1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("starter", ["package", "user"])
def test_a_gradient_repeats_bit_for_bit_under_load(starter):
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        output_of(in_new_process(repeat_steps, starter))
    finally:
        busy.kill()
        busy.wait()
