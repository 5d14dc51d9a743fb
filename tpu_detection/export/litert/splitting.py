"""Split a detector into stages, and describe the work that the host does between them."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchvision.models.detection.faster_rcnn import TwoMLPHead

from tpu_detection.core.canvas import Size
from tpu_detection.export.litert.lowering import RELU, convolution, doubling_convolution, lower
from tpu_detection.export.litert.network import Layer, Network
from tpu_detection.models.rcnn.roi_heads import LEAST_DETECTION_SIDE
from tpu_detection.ops.pyramid import level_areas

_MOST_ROIS_AT_ONCE = 128


def backbone_stage(model: Any, canvas: Size) -> Network:
    """Gives the logits of every level, then the deltas, then the maps that RoIs are pooled from."""
    maps = lower(model.backbone, _input(3, *canvas))
    head = model.rpn.head
    hidden = {name: lower(head.conv, each) for name, each in maps.items()}
    outputs = {f"logits_{name}": lower(head.cls_logits, each) for name, each in hidden.items()}
    outputs |= {f"deltas_{name}": lower(head.bbox_pred, each) for name, each in hidden.items()}
    pooled = model.roi_heads.box_roi_pool.featmap_names
    return Network(outputs | {f"features_{name}": each for name, each in maps.items() if name in pooled})


def head_stages(model: Any) -> dict[str, Network]:
    heads, channels = model.roi_heads, model.backbone.out_channels
    hidden = _box_features(model)
    predictor = heads.box_predictor
    outputs = {"logits": lower(predictor.cls_score, hidden), "deltas": lower(predictor.bbox_pred, hidden)}
    stages = {"box_head": Network(outputs)}
    if heads.has_mask():
        up, _, last = heads.mask_predictor
        hidden = lower(heads.mask_head, _input(channels, *heads.mask_roi_pool.output_size))
        corners = Layer("split_channels", [replace(doubling_convolution(hidden, up), limits=RELU)], window=4)
        stages["mask_head"] = Network({"logits": lower(last, corners)})
    if heads.has_keypoint():
        hidden = lower(heads.keypoint_head, _input(channels, *heads.keypoint_roi_pool.output_size))
        corners = doubling_convolution(hidden, heads.keypoint_predictor.kps_score_lowres)
        stages["keypoint_head"] = Network({"logits": corners})
    return stages


def host_settings(model: Any, backbone: Network) -> dict[str, Any]:
    rpn, heads, height = model.rpn, model.roi_heads, backbone.layers[0].shape[2]
    maps = [layer for name, layer in backbone.outputs.items() if name.startswith("features")]
    depths = [round(math.log2(height / layer.shape[2])) for layer in maps]

    def boxes(part: Any, least_side: float, limit: int) -> dict[str, Any]:
        coding = {"weights": part.box_coder.weights, "max_growth": part.box_coder.bbox_xform_clip}
        return coding | {"least_side": least_side, "nms_threshold": part.nms_thresh, "limit": limit}

    settings = {
        "proposals": boxes(rpn, rpn.min_size, rpn.post_nms_top_n())
        | {
            "anchors": [shapes.tolist() for shapes in rpn.anchor_generator.cell_anchors],
            "candidates": rpn.pre_nms_top_n(),
            "score_threshold": rpn.score_thresh,
        },
        "detections": boxes(heads, LEAST_DETECTION_SIDE, heads.detections_per_img),
    }
    for task in ("box", "mask", "keypoint"):
        if pooler := getattr(heads, f"{task}_roi_pool"):
            settings[f"{task}_head"] = {
                "side": pooler.output_size[0],
                "samples": pooler.sampling_ratio,
                "scales": [2.0**-depth for depth in depths],
                "level_areas": level_areas(pooler, depths)[: len(depths) - 1],
            }
    return settings


def _box_features(model: Any) -> Layer:
    head, channels, side = (
        model.roi_heads.box_head,
        model.backbone.out_channels,
        model.roi_heads.box_roi_pool.output_size,
    )
    if not isinstance(head, TwoMLPHead):
        return lower(head, _input(channels, *side))
    # The Edge TPU has no batch axis, so the RoIs lie along a row, each with its cells as channels.
    proposals = model.rpn.post_nms_top_n()
    rois = math.ceil(proposals / math.ceil(proposals / _MOST_ROIS_AT_ONCE))
    weight = head.fc6.weight.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1)[:, :, None, None]
    hidden = convolution(_input(weight.shape[1], 1, rois), weight, head.fc6.bias, limits=RELU)
    return lower(nn.Sequential(head.fc7, nn.ReLU()), hidden)


def _input(channels: int, height: int, width: int) -> Layer:
    return Layer("input", shape=torch.Size([1, channels, height, width]))
