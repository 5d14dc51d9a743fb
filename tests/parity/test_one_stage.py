"""The builders of RetinaNet, FCOS and SSD against torchvision's, and what is particular to those models."""

import pytest
import torch
from torch import nn
from torchvision.models import detection

import tpu_detection
from tests.conformance.test_models import assert_parity, batch
from tests.detectors import assert_same_detections, assert_trains_like, inference_step, photos, rounding_noise
from tests.families import fcos, retinanet, small_ssd, stock_counterpart

BUILDERS = [
    "retinanet_resnet50_fpn",
    "retinanet_resnet50_fpn_v2",
    "fcos_resnet50_fpn",
    "ssd300_vgg16",
    "ssdlite320_mobilenet_v3_large",
]
CPU = torch.device("cpu")


def smooth_pool(x, size, stride, padding, dilation, ceil_mode, return_indices):
    return nn.functional.avg_pool2d(x, size, stride, padding, ceil_mode)


@pytest.mark.parametrize("name", [pytest.param(each, marks=[pytest.mark.slow] * ("vgg" in each)) for each in BUILDERS])
def test_a_builder_gives_torchvisions_model(name, monkeypatch):
    # A smooth ReLU on both sides, since among millions of inputs one is always within rounding of 0.
    monkeypatch.setattr("torch.nn.functional.relu", lambda x, inplace=False: x * (4 * x).sigmoid())
    if "vgg" in name:  # Likewise, rounding picks another winner in a hundred of VGG's pooling windows.
        monkeypatch.setattr("torch.nn.functional.max_pool2d", smooth_pool)
    settings = {
        "weights": None,
        "weights_backbone": None,
        "num_classes": 3,
        "score_thresh": 0.0,
        "detections_per_img": 8,
    }
    settings |= {} if "ssd" in name else {"min_size": 96, "max_size": 128}
    torch.manual_seed(0)
    model, (images, targets) = getattr(tpu_detection, name)(**settings), photos()
    stock = getattr(detection, name)(**settings)
    assert isinstance(model, type(stock)) and type(model) is getattr(tpu_detection, type(stock).__name__)
    stock.load_state_dict(model.state_dict())

    for path, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):  # Otherwise a deep network amplifies rounding.
            nn.init.constant_(layer.weight, 0.1 if path.endswith("bn3") else 0.5), nn.init.constant_(layer.bias, 0.3)
            layer.momentum = 1.0
        elif isinstance(layer, nn.Conv2d) and path.startswith("head"):  # Otherwise scores tie.
            nn.init.kaiming_normal_(layer.weight, a=100 if "vgg" in name else 1)
    stock = stock_counterpart(model, images)
    assert_trains_like(model, stock, images, targets)
    with torch.no_grad():
        expected = stock.eval()(images)
        assert_same_detections(model.eval()(images), expected, rounding_noise(stock, images, expected))


@pytest.mark.parametrize("kind", ["smooth_l1", "giou", "diou", "ciou"])
def test_retinanets_box_losses(kind):
    model = retinanet()
    model.head.regression_head._loss_type = kind
    assert_parity(model, CPU)


@pytest.mark.parametrize("new_model", [retinanet, fcos])
def test_label_zero_is_a_class_in_lists_and_never_in_the_engine(new_model):
    model, (images, targets) = new_model(), batch((3, 2))
    model.head.classification_head.cls_logits.bias.data[::3] += 0.5
    for target in targets:
        target["labels"].zero_()
    assert_trains_like(model, stock_counterpart(model, images), images, targets)
    padded = model.pad(images)[0]
    every, objects = model.eval()(padded), inference_step(model, CPU)(padded)
    assert (every.labels[every.valid] == 0).any()
    assert objects.scores[objects.valid].tolist() == every.scores[every.valid & (every.labels > 0)].tolist()


@pytest.mark.parametrize("new_model", [retinanet, fcos, small_ssd])
def test_objects_that_coincide_or_that_no_anchor_fits(new_model):
    model, (images, targets) = new_model(), batch((4, 4))
    targets[0]["boxes"][1] = targets[0]["boxes"][0]
    targets[1]["boxes"][:2] = torch.tensor([[5.0, 5, 6, 6], [0, 50, 200, 51]])
    assert_trains_like(model, stock_counterpart(model, images), images, targets)
