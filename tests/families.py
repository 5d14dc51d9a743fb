"""A small model of each family, for the tests that every family must pass. A new family adds its own here."""

from functools import partial

import pytest
import torch
from torch import nn
from torchvision.models.detection import ssd
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.retinanet import RetinaNetHead

import tpu_detection
from tests.detectors import oracle, tiny_model
from tests.detrs import ARCHITECTURES, Oracle, enlivened, small_detr
from tests.tiny_runs import OPTIONS, tiny_config
from tpu_detection.config import parse_config
from tpu_detection.config.families.registry import MODELS
from tpu_detection.models.build import build_model
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.ops.random import uniform

SIZES = {"min_size": 128, "max_size": 160}
DETECTIONS = {"score_thresh": 0.0, "detections_per_img": 8, "topk_candidates": 30}


def _stages(width, *strides):
    inputs = [3, *[width] * len(strides)]
    pairs = zip(inputs, strides, strict=False)
    return [nn.Sequential(nn.Conv2d(each, width, step + 1, step, step // 2), nn.ReLU()) for each, step in pairs]


def _pyramid(width):
    return BackboneWithFPN(nn.Sequential(*_stages(width, 8, 2)), {"0": "0", "1": "1"}, [width] * 2, width)


def _spread(model):
    """Spread a new head's outputs, so that rounding does not decide the order of scores."""
    for layer in model.head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    model.object_slots = 8
    return model


def retinanet(classes=3, **settings):
    torch.manual_seed(0)
    anchors = AnchorGenerator(((24, 32), (48, 64), (96, 128)), ((0.5, 2.0),) * 3)
    head = RetinaNetHead(8, 4, classes)
    for part in (head.classification_head, head.regression_head):
        part.conv = part.conv[:1]
    options = {"anchor_generator": anchors, "head": head} | SIZES | DETECTIONS | settings
    return _spread(tpu_detection.RetinaNet(_pyramid(8), classes, **options))


def fcos(classes=3, **settings):
    torch.manual_seed(0)
    points, head = AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3), FCOSHead(64, 1, classes, num_convs=1)
    nn.init.constant_(head.regression_head.bbox_reg.bias, 2)
    options = {"anchor_generator": points, "head": head} | SIZES | DETECTIONS | settings
    return _spread(tpu_detection.FCOS(_pyramid(64), classes, **options))


class Stages(nn.ModuleList):
    def forward(self, pixels):
        return {str(level): (pixels := stage(pixels)) for level, stage in enumerate(self)}


def small_ssd(classes=3, **settings):
    torch.manual_seed(0)
    boxes = DefaultBoxGenerator([[2], [2, 3], [2]])
    head = ssd.SSDHead([8] * 3, boxes.num_anchors_per_location(), classes)
    options = {"head": head} | DETECTIONS | settings
    return _spread(tpu_detection.SSD(Stages(_stages(8, 8, 2, 2)), boxes, (150, 110), classes, **options))


SMALL_MODELS = {
    "fasterrcnn": lambda: tiny_model("box"),
    "retinanet": retinanet,
    "fcos": fcos,
    "ssdlite320_mobilenet_v3_large": small_ssd,
} | {name: partial(small_detr, name) for name in ARCHITECTURES}
"""The keys are the models' names in a config."""


def stock_counterpart(model, images):
    """Return torchvision's or transformers' model with the same weights, canvas and random samples."""
    if isinstance(model, SetDetector):
        return Oracle(model)
    if isinstance(model, tpu_detection.FasterRCNN):
        return oracle(model, images)
    stock, canvas = tpu_detection.to_torchvision(model), model.pad(images)[0].pixels.shape[2:]
    stock.transform.max_by_axis = lambda shapes: [shapes[0][0], *canvas]
    return stock


def lively(*arguments, **options):
    """Build a model whose scores are spread out, as a trained one's are."""
    model = build_model(*arguments, **options)
    if isinstance(model, SetDetector):
        return enlivened(model)
    for layer in getattr(model, "head", nn.Identity()).modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=2)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.constant_(layer.weight, 0.5)
    return model


def small_options(name):
    """Return `model.options` that make the named model small enough to train within a test."""
    wanted = OPTIONS | {"detections_per_img": 4, "topk_candidates": 20, "score_thresh": 0.001}
    if name in ARCHITECTURES:
        pytest.importorskip("transformers")
        wanted |= {"architecture": ARCHITECTURES[name]} | ({"min_size": 96} if name.startswith("rf_detr") else {})
    return {key: value for key, value in wanted.items() if key in MODELS[name].options.model_fields}


def small_config(name, **sections):
    backbone = {"backbone": "resnet18", "stages": 3, "channels": 32} if MODELS[name].takes_backbone else {}
    model = {"name": name, "options": small_options(name)} | backbone
    return parse_config(tiny_config().model_dump() | {"model": model}, "the test").updated(**sections)


def with_own_draws(model):
    """Make a test model draw its samples and noise on the device, as users' models do."""
    if isinstance(model, tpu_detection.FasterRCNN):
        del model.rpn.fg_bg_sampler.draw_keys, model.roi_heads.fg_bg_sampler.draw_keys
    if hasattr(model, "draw_noise"):
        model.draw_noise = uniform
    return model
