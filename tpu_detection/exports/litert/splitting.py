"""Split a detector into stages, and describe the work that the host does between them."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchvision.models.detection.faster_rcnn import TwoMLPHead

from tpu_detection.core.canvas import Size
from tpu_detection.exports.litert.lowering import RELU, convolution, doubling_convolution, lower
from tpu_detection.exports.litert.network import Layer, Network
from tpu_detection.models.rcnn.staged import StagedRcnn

_MOST_ROIS_AT_ONCE = 128


def backbone_stage(model: StagedRcnn, canvas: Size) -> Network:
    """Build the stage that outputs the logits of every level, then the deltas, then the maps to pool RoIs from."""
    maps = lower(model.backbone, _input(3, *canvas))
    head = model.proposal_head
    hidden = {name: lower(head.conv, each) for name, each in maps.items()}
    outputs = {f"logits_{name}": lower(head.cls_logits, each) for name, each in hidden.items()}
    outputs |= {f"deltas_{name}": lower(head.bbox_pred, each) for name, each in hidden.items()}
    pooled = model.branches["box"].pooler.featmap_names
    return Network(outputs | {f"features_{name}": each for name, each in maps.items() if name in pooled})


def head_stages(model: StagedRcnn) -> dict[str, Network]:
    hidden, predictor = _box_features(model), model.branches["box"].predictor
    outputs = {"logits": lower(predictor.cls_score, hidden), "deltas": lower(predictor.bbox_pred, hidden)}
    stages = {"box_head": Network(outputs)}
    if mask := model.branches.get("mask"):
        up, _, last = mask.predictor
        hidden = lower(mask.head, _input(model.channels, *mask.pooler.output_size))
        corners = Layer("split_channels", [replace(doubling_convolution(hidden, up), limits=RELU)], window=4)
        stages["mask_head"] = Network({"logits": lower(last, corners)})
    if keypoint := model.branches.get("keypoint"):
        hidden = lower(keypoint.head, _input(model.channels, *keypoint.pooler.output_size))
        corners = doubling_convolution(hidden, keypoint.predictor.kps_score_lowres)
        stages["keypoint_head"] = Network({"logits": corners})
    return stages


def host_settings(model: StagedRcnn, backbone: Network) -> dict[str, Any]:
    height = backbone.layers[0].shape[2]
    maps = [layer for name, layer in backbone.outputs.items() if name.startswith("features")]
    return model.host_settings([round(math.log2(height / layer.shape[2])) for layer in maps])


def _box_features(model: StagedRcnn) -> Layer:
    (pooler, head, _), channels = model.branches["box"], model.channels
    if not isinstance(head, TwoMLPHead):
        return lower(head, _input(channels, *pooler.output_size))
    # The Edge TPU has no batch axis, so the RoIs lie along a row, each with its cells as channels.
    proposals = model.proposals
    rois = math.ceil(proposals / math.ceil(proposals / _MOST_ROIS_AT_ONCE))
    weight = head.fc6.weight.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1)[:, :, None, None]
    hidden = convolution(_input(weight.shape[1], 1, rois), weight, head.fc6.bias, limits=RELU)
    return lower(nn.Sequential(head.fc7, nn.ReLU()), hidden)


def _input(channels: int, height: int, width: int) -> Layer:
    return Layer("input", shape=torch.Size([1, channels, height, width]))
