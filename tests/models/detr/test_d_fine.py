"""Where D-FINE's losses follow its authors and not transformers. The parity tests hold their values."""

import pytest
import torch

import tpu_detection
from tests.detectors import drawn
from tests.detrs import repeatable, small_detr, stock_detr, stock_processor

pytest.importorskip("transformers")


def batch():
    return drawn([(100, 125), (120, 200)], (3, 1))


def reaches(loss, weight):
    (gradient,) = torch.autograd.grad(loss, weight, retain_graph=True, allow_unused=True)
    return gradient is not None and bool(gradient.any())


def test_every_layer_learns_classes_and_bins():
    model = small_detr("d_fine", decoder_layers=3, num_denoising=0)
    losses = model(*batch())
    assert all(reaches(losses["loss_vfl"], head.weight) for head in model.decoder.class_embed)
    assert all(reaches(losses["loss_fgl"], head.layers[-1].weight) for head in model.decoder.bbox_embed)


@pytest.mark.parametrize("stated", [{"reg_scale": 4.0, "up": 0.25}, {"reg_scale": 8.0, "up": 0.5}])
def test_the_bins_are_those_of_the_weights_whatever_the_config_says(stated):
    right, wrong = stock_detr("d_fine", reg_scale=8.0, up=0.25), stock_detr("d_fine", **stated)
    wrong.load_state_dict(right.state_dict())
    models = (repeatable(tpu_detection.from_transformers(each, stock_processor("d_fine"))) for each in (right, wrong))
    torch.testing.assert_close(*(model(*batch()) for model in models))
