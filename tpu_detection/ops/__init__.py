"""Replacements for `torchvision.ops` that also run on a TPU, their padded and quantized forms, and DETR's ops."""

from tpu_detection.backend.peers import batch_count
from tpu_detection.ops.deformable import deformable_attention
from tpu_detection.ops.dropin_nms import batched_nms, nms, padded_nms
from tpu_detection.ops.dropin_roi_align import MultiScaleRoIAlign, RoIAlign, quantized_roi_align, roi_align
from tpu_detection.ops.hungarian import hungarian_match

__all__ = [
    "MultiScaleRoIAlign",
    "RoIAlign",
    "batch_count",
    "batched_nms",
    "deformable_attention",
    "hungarian_match",
    "nms",
    "padded_nms",
    "quantized_roi_align",
    "roi_align",
]
