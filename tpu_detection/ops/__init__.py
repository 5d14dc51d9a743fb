"""Replacements for `torchvision.ops` that also run on a TPU, DETR's ops, and helpers for writing static models."""

from tpu_detection.backend import constant
from tpu_detection.backend.host_tables import made_on_host
from tpu_detection.backend.peers import batch_count, batch_sum
from tpu_detection.ops.deformable import deformable_attention
from tpu_detection.ops.division import divide, floor_divide
from tpu_detection.ops.dropin_nms import batched_nms, nms, padded_nms
from tpu_detection.ops.dropin_roi_align import MultiScaleRoIAlign, RoIAlign, quantized_roi_align, roi_align
from tpu_detection.ops.hungarian import hungarian_match
from tpu_detection.ops.random import uniform
from tpu_detection.ops.select import pick, take

__all__ = [
    "MultiScaleRoIAlign",
    "RoIAlign",
    "batch_count",
    "batch_sum",
    "batched_nms",
    "constant",
    "deformable_attention",
    "divide",
    "floor_divide",
    "hungarian_match",
    "made_on_host",
    "nms",
    "padded_nms",
    "pick",
    "quantized_roi_align",
    "roi_align",
    "take",
    "uniform",
]
