"""Every builder against torchvision's, through the very steps that the trainer runs."""

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.roi_heads import paste_masks_in_image

import tpu_detection
from tests.detectors import (
    SMALL,
    assert_one_program,
    assert_same_detections,
    assert_same_training,
    gradients_of,
    inference_step,
    losses_and_gradients,
    oracle,
    photos,
    prepared,
    rounding_noise,
    train_step,
)
from tpu_detection.models.postprocess import unpad

BUILDERS = [name for name in tpu_detection.__all__ if "rcnn_" in name]
SETTINGS = SMALL | {"weights": None, "weights_backbone": None, "num_classes": 3, "min_size": 96, "max_size": 128}


def build(name, device):
    # At the same settings the two MobileNets would be one program, and the second would compile nothing.
    settings = SETTINGS | ({"num_classes": 4} if "320" in name else {})
    torch.manual_seed(0)
    model = prepared(getattr(tpu_detection, name)(**settings, rpn_score_thresh=0.0))
    if "resnet50" in name and device.type in ("xla", "tpu"):
        # A stage's later blocks repeat its second, and would only lengthen the compile. The CPU's cases have them all.
        for stage in (f"layer{number}" for number in range(1, 5)):
            model.backbone.body[stage] = model.backbone.body[stage][:2]
    # At its initial weights a deep network with batch norm amplifies rounding until no two runs agree.
    for module_name, module in model.backbone.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.constant_(module.weight, 0.1 if module_name.endswith("bn3") else 0.5)
            nn.init.constant_(module.bias, 0.3)
    if model.roi_heads.has_mask():
        nn.init.normal_(model.roi_heads.mask_predictor.mask_fcn_logits.weight, std=0.05)
    return model


@pytest.mark.parametrize("name", BUILDERS)
def test_is_torchvisions_class_with_its_state_dict(name):
    with torch.device("meta"):
        ours, stock = getattr(tpu_detection, name)(**SETTINGS), getattr(detection, name)(**SETTINGS)
    assert isinstance(ours, type(stock))
    assert type(ours) is getattr(tpu_detection, type(stock).__name__)
    assert [(key, value.shape) for key, value in ours.state_dict().items()] == [
        (key, value.shape) for key, value in stock.state_dict().items()
    ]


@pytest.mark.large
@pytest.mark.slow_on_xla
@pytest.mark.parametrize("name", BUILDERS)
def test_training_step(name, device, monkeypatch):
    # Among millions of ReLU inputs one is always within rounding of 0, and its gradient flips. So both sides get a
    # smooth ReLU here. The small models' tests keep the real one.
    monkeypatch.setattr("torch.nn.functional.relu", lambda x, inplace=False: x * (4 * x).sigmoid())
    model, (images, targets) = build(name, device), photos(keypoints=17)
    stock = oracle(model, images)
    expected = losses_and_gradients(stock, images, targets)

    step = train_step(model, device)
    with tpu_detection.audit(lines=False) as report:
        losses = step(*model.pad(images, targets), lr=0.0).losses.cpu()
        report.step()
        gradients = gradients_of(step)
        buffers = {key: buffer.cpu().clone() for key, buffer in model.named_buffers()}
        if device.type in ("xla", "tpu"):
            step(*model.pad(images[::-1], targets[::-1]), lr=1e-3).losses.cpu()

    assert_same_training((dict(zip(step.loss_names, losses.tolist(), strict=True)), gradients), expected)
    torch.testing.assert_close(buffers, dict(stock.named_buffers()), rtol=1e-4, atol=1e-4)
    if device.type in ("xla", "tpu"):
        assert_one_program(report, steps=2)


@pytest.mark.large
@pytest.mark.slow_on_xla
@pytest.mark.parametrize("name", BUILDERS)
def test_inference_step(name, device):
    model, (images, _) = build(name, device), photos()
    with torch.no_grad():
        settle_statistics(model, *photos(keypoints=17))
        stock = oracle(model, images).eval()
        expected = stock(images)
        noise = rounding_noise(stock, images, expected)

    step, batch = inference_step(model, device), model.pad(images)[0]
    with tpu_detection.audit(lines=False) as report:
        detections = step(batch)
        report.step()
        if device.type in ("xla", "tpu"):
            step(model.pad(images[::-1])[0])

    found = unpad(detections, batch.sizes.tolist(), [image.shape[1:] for image in images])
    for each, image in zip(found, images, strict=True):
        if "masks" in each:
            each["masks"] = paste_masks_in_image(each["masks"], each["boxes"], image.shape[1:])
    assert_same_detections(found, expected, noise)
    if device.type in ("xla", "tpu"):
        assert_one_program(report, steps=2)


def settle_statistics(model, images, targets):
    """Set batch norm's statistics from these images. With the initial ones the features fade, and all scores tie."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(images, targets)
