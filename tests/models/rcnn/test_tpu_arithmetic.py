"""Whole steps, with a TPU's arithmetic."""

import pytest
import torch

from tests.detectors import assert_tpu_arithmetic_decides_alike, drawn, model_with_every_head
from tpu_detection.backend import mark_step
from tpu_detection.runtime.device import open_device

pytest.importorskip("jaxlib")
from tpu_detection.testing.programs import kind, opened, operations, trace_call
from tpu_detection.testing.quotients import fragile_uses


def test_a_model_decides_as_on_the_cpu(chip):
    """Its finest grid is 41 x 82, on which a plain division puts anchors at the wrong edge."""
    model = model_with_every_head(min_size=164, max_size=328, box_detections_per_img=30)
    with torch.no_grad():  # Or scores nearly tie.
        model.roi_heads.box_predictor.cls_score.weight.mul_(50)
    model.canvases = [(164, 328)]
    assert_tpu_arithmetic_decides_alike(model, *drawn([(164, 328), (150, 300)], (4, 2)), chip, box_tolerance=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nothing_in_a_step_rests_on_an_inexact_quotient_or_product(chip, precision):
    model = model_with_every_head()
    images, targets = model.pad(*drawn([(100, 160)], (2,)))
    images, targets = images.to(chip), targets._replace(mask_windows=targets.boxes.clone()).to(chip)
    model.to(chip)
    mark_step(chip)

    def step():
        with open_device(chip.type, precision).computing():
            found, losses = model.eval()(images), model.train()(images, targets)
        return found, torch.autograd.grad(sum(losses.values()), list(model.parameters()))

    with open_device(chip.type, precision).matmul_precision():
        bytecode = trace_call(step).bytecode
    assert fragile_uses(bytecode) == []
    with opened(bytecode) as module:  # Not convolutions: torch_xla gives their gradients no precision.
        products = [str(each) for each in operations(module) if kind(each) in ("dot", "dot_general")]
    assert {"HIGHEST" in each for each in products} == {precision == "fp32"}
