"""The ways that people build, change and call torchvision's detectors."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torchvision import tv_tensors
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

import tpu_detection
from tests.detectors import (
    CHANNELS,
    SMALL,
    assert_same_detections,
    assert_trains_like,
    drawn,
    oracle,
    photos,
    prepared,
    tiny_model,
)
from tpu_detection import InputError


def assert_like_torchvision(model, images, targets):
    stock = oracle(model, images)
    assert_trains_like(model, stock, images, targets)
    with torch.no_grad():
        assert_same_detections(model.eval()(images), stock.eval()(images))


@pytest.mark.parametrize("name", [name for name in tpu_detection.__all__ if "rcnn" in name.lower()])
def test_signatures_are_torchvisions(name):
    assert inspect.signature(getattr(tpu_detection, name)) == inspect.signature(getattr(detection, name))


def test_a_backbone_that_returns_one_tensor():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, CHANNELS, 9, 8, 4), nn.ReLU())
    backbone.out_channels = CHANNELS
    model = tpu_detection.MaskRCNN(
        backbone,
        num_classes=3,
        rpn_anchor_generator=AnchorGenerator(((16, 32, 64, 128, 256),), ((0.5, 1.0, 2.0),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 6, -1),
        **SMALL,
    )
    assert_like_torchvision(prepared(model), *photos())


def test_parts_swapped_and_settings_changed_after_construction():
    model = tiny_model()
    model.roi_heads.box_predictor = FastRCNNPredictor(16, 7)
    model.roi_heads.mask_predictor = MaskRCNNPredictor(CHANNELS, 5, 7)
    model.rpn.anchor_generator = AnchorGenerator(((12, 24),) * 5, ((0.4, 1.0),) * 5)
    model.rpn.head = RPNHead(CHANNELS, 4, conv_depth=2)
    model.transform = GeneralizedRCNNTransform(64, 200, [0.5] * 3, [0.2] * 3)
    model.transform.min_size = (120,)
    model.roi_heads.score_thresh, model.roi_heads.nms_thresh, model.roi_heads.detections_per_img = 0.1, 0.2, 9
    with torch.no_grad():
        model.rpn.head.conv[1][0].weight.mul_(30)
    assert_like_torchvision(prepared(model), *photos(classes=7))


def test_heads_of_the_users_own_and_batch_norm_that_ignores_padding():
    class OwnRPNHead(RPNHead):
        pass

    model = tiny_model(
        rpn_head=OwnRPNHead(CHANNELS, 3),
        box_head=FastRCNNConvFCHead((CHANNELS, 7, 7), [4], [16], norm_layer=nn.BatchNorm2d),
        mask_head=MaskRCNNHeads(CHANNELS, (CHANNELS,), 1, norm_layer=nn.BatchNorm2d),
        mask_predictor=nn.Conv2d(CHANNELS, 3, 3),
        box_batch_size_per_image=200,
    )
    assert_like_torchvision(model, *photos())


@pytest.mark.parametrize("channels", [1, 4])
def test_another_number_of_channels(channels):
    model = tiny_model(image_mean=[0.5] * channels, image_std=[0.2] * channels)
    model.backbone.body["0"][0] = nn.Conv2d(channels, CHANNELS, 5, 4, 2)
    images, targets = photos()
    assert_like_torchvision(model, [image[[0, 1, 2, 0][:channels]] for image in images], targets)


def test_tv_tensors_extra_keys_and_a_validation_loss():
    model, (images, targets) = tiny_model(), photos()
    wrapped = [
        {
            "boxes": tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=image.shape[1:]),
            "masks": tv_tensors.Mask(target["masks"].bool()),
            "labels": target["labels"],
            "image_id": 7,
            "name": "a.png",
        }
        for image, target in zip(images, targets, strict=True)
    ]
    before = copy.deepcopy(targets)
    with torch.no_grad():
        losses = model(tuple(map(tv_tensors.Image, images)), tuple(wrapped))
    torch.testing.assert_close(losses, model(images, targets))
    torch.testing.assert_close(targets, before)
    assert not any(loss.requires_grad for loss in losses.values())


def test_no_detections_have_torchvisions_shapes():
    for kind in ("mask", "keypoint"):
        model, images = tiny_model(kind, box_score_thresh=1.0).eval(), photos()[0]
        torch.testing.assert_close(model(images), oracle(model, images)(images))


def test_uint8_images_a_stacked_batch_and_ones_own_canvas():
    model = tiny_model().eval()
    pixels = (torch.stack(drawn([(90, 120)] * 2, (1, 2))[0]) * 255).to(torch.uint8)
    torch.testing.assert_close(model(pixels), model(list(pixels / 255)))
    model.canvases = [(256, 256), (192, 192), (64, 64)]
    assert model.pad(pixels)[0].pixels.shape[2:] == (192, 192)
    model.canvases = [(64, 64)]
    with pytest.raises(InputError, match="need a canvas of 120x160"):
        model(pixels)


def test_copies_pickles_and_conversions_keep_everything():
    model, images = tiny_model(box_nms_thresh=0.3, bbox_reg_weights=(3.0, 3.0, 2.0, 2.0)).eval(), photos()[0]
    stock = tpu_detection.to_torchvision(model)
    assert type(stock) is detection.MaskRCNN
    assert b"tpu_detection" not in pickle.dumps(stock)
    converted = tpu_detection.from_torchvision(stock)
    assert type(stock.rpn) is detection.rpn.RegionProposalNetwork
    assert converted.rpn.head.cls_logits.weight is not stock.rpn.head.cls_logits.weight
    for twin in (converted, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin(images), model(images), rtol=0, atol=0)
    stock.load_state_dict(model.state_dict())
    model.load_state_dict(stock.state_dict())


def overriding(part, method):
    part.__class__ = type("Custom", (type(part),), {method: lambda *args: None})


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(CHANNELS)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: overriding(m, "forward"), "The model is a Custom with its own forward"),
        (lambda m: overriding(m.rpn, "filter_proposals"), "rpn is a Custom with its own filter_proposals"),
        (lambda m: overriding(m.roi_heads, "forward"), "roi_heads is a Custom"),
        (lambda m: overriding(m.roi_heads.fg_bg_sampler, "__call__"), "roi_heads.fg_bg_sampler is a Custom"),
        (lambda m: overriding(m.rpn.anchor_generator, "forward"), "rpn.anchor_generator is a Custom"),
        (lambda m: overriding(m.transform, "normalize"), "transform is a Custom with its own normalize"),
        (lambda m: setattr(m.roi_heads, "box_roi_pool", nn.Identity()), "roi_heads.box_roi_pool is a Identity"),
        (lambda m: m.roi_heads.mask_head.append(Residual()), "roi_heads.mask_head.1 is a Residual with batch norm"),
    ],
)
def test_a_part_that_cannot_be_static_is_refused_by_name(spoil, message):
    stock = tpu_detection.to_torchvision(tiny_model())
    spoil(stock)
    with pytest.raises(InputError, match=message):
        tpu_detection.from_torchvision(stock)


def test_a_half_finished_swap_of_the_anchors_is_named():
    model = tiny_model().eval()
    model.rpn.anchor_generator = AnchorGenerator(((12, 24),) * 5, ((0.4, 1.0),) * 5)
    with pytest.raises(InputError, match=r"RPNHead\(channels, 4\)"):
        model(photos()[0])
