import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import segmentation
from torchvision.models.segmentation.deeplabv3 import DeepLabHead
from torchvision.models.segmentation.fcn import FCNHead

import tpu_detection
from tests.detectors import assert_one_program, assert_same_training, losses_and_gradients
from tpu_detection.backend import mark_step


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Conv2d(3, 8, 5, 4, 2), nn.Conv2d(8, 8, 3, 2, 1)

    def forward(self, images):
        low = self.low(images).relu()
        high = self.high(low)
        return {"low": low, "aux": low, "high": high, "out": high}


def stock_model(kind):
    torch.manual_seed(0)
    model = {
        "fcn": lambda: segmentation.FCN(Backbone(), FCNHead(8, 5), FCNHead(8, 5)),
        "deeplab": lambda: segmentation.DeepLabV3(Backbone(), DeepLabHead(8, 5)),
        "lraspp": lambda: segmentation.LRASPP(Backbone(), 8, 8, 5),
    }[kind]()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def batch():
    torch.manual_seed(1)
    labels = torch.randint(5, (4, 37, 50))
    labels[0], labels[1, :9] = 255, 255
    return torch.randn(4, 3, 37, 50) + torch.randn(4, 3, 1, 1), labels


@pytest.mark.parametrize("kind", ["fcn", "deeplab", "lraspp"])
@pytest.mark.large
def test_training_and_inference_match_as_one_graph(kind, device):
    stock, (images, labels) = stock_model(kind), batch()
    model = tpu_detection.from_torchvision(stock).to(device)
    assert isinstance(model, type(stock))
    assert type(tpu_detection.to_torchvision(model)) is type(stock)

    with torch.no_grad(), tpu_detection.audit(lines=False) as inference:
        logits = model.eval()(images.to(device))["out"].cpu()
    torch.testing.assert_close(logits, stock.eval()(images)["out"], rtol=0, atol=1e-5)

    outputs = stock.train()(images)
    losses = {f"loss_{key}": F.cross_entropy(each, labels, ignore_index=255) for key, each in outputs.items()}
    sum(losses.values()).backward()
    expected = (
        {key: loss.item() for key, loss in losses.items()},
        {name: weight.grad for name, weight in stock.named_parameters()},
    )

    def step(labels):
        model.train().zero_grad()
        losses = model(images.to(device), labels)
        sum(losses.values()).backward()
        mark_step(device)
        gradients = {name: weight.grad.cpu() for name, weight in model.named_parameters()}
        return {key: loss.item() for key, loss in losses.items()}, gradients

    mark_step(device)
    with tpu_detection.audit(lines=False) as training:
        ours = step(labels)
        training.step()
        ignored_losses, ignored_gradients = step(torch.full_like(labels, 255))
    assert_same_training(ours, expected)
    assert not any(ignored_losses.values())
    assert not any(gradient.any() for gradient in ignored_gradients.values())
    if device.type == "xla":
        assert_one_program(inference, steps=1)
        assert_one_program(training, steps=2)


def test_an_unknown_label_is_named_on_the_host_and_nan_on_xla(xla):
    model, (images, labels) = tpu_detection.from_torchvision(stock_model("lraspp")), batch()
    labels[2, 0, 0] = 7
    with pytest.raises(tpu_detection.InputError, match="Image 2 has the label 7"):
        losses_and_gradients(model, images, labels)
    assert model.to(xla)(images.to(xla), labels.to(xla))["loss_out"].cpu().isnan()
