"""Drop-in replacements for `torchvision.ops` that also run on XLA, and their padded and quantized forms."""

from tpu_detection.ops.dropin_nms import batched_nms, nms, padded_nms
from tpu_detection.ops.dropin_roi_align import MultiScaleRoIAlign, RoIAlign, quantized_roi_align, roi_align

__all__ = [
    "MultiScaleRoIAlign",
    "RoIAlign",
    "batched_nms",
    "nms",
    "padded_nms",
    "quantized_roi_align",
    "roi_align",
]
