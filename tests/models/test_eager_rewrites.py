import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import FrozenBatchNorm2d

from tpu_detection.models.eager_rewrites import eager_rewrites


class Flattening(nn.Module):
    def forward(self, maps):
        return maps.view(len(maps), -1)


def network(*more):
    torch.manual_seed(0)
    shared = nn.Conv2d(4, 4, 1, bias=False)
    first = nn.Conv2d(3, 4, 3, bias=False), FrozenBatchNorm2d(4), BasicBlock(4, 4, norm_layer=FrozenBatchNorm2d)
    model = nn.Sequential(*first, shared, FrozenBatchNorm2d(4), shared, *more)
    for buffer in model.buffers():
        buffer.uniform_(0.5, 2)
    return model


def test_frozen_norms_are_folded_and_nothing_changes():
    model, images = network(), torch.rand(2, 3, 8, 8)
    expected = model(images)
    with eager_rewrites(model, images.device):
        found, folded = model(images), model[:2](images)
    assert "Convolution" in folded.grad_fn.name()
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.sum(), list(model.parameters())) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("change", [None, "layer", "hook"])
def test_only_a_model_without_the_users_code_goes_channels_last(change):
    model, images = network(*[Flattening()] * (change == "layer")), torch.rand(2, 3, 8, 8)
    if change == "hook":
        model[0].register_forward_hook(lambda *_: None)
    with torch.autocast("cpu", torch.bfloat16), eager_rewrites(model, images.device):
        assert model(images).is_contiguous() == (change is not None)
