"""Give torchvision's own `roi_align` and `nms` XLA kernels."""

from functools import cache

import torch
from torch import Tensor

from tpu_detection.ops.dropin_nms import nms
from tpu_detection.ops.dropin_roi_align import roi_align


def patch_torchvision() -> None:
    """Make `torchvision.ops.roi_align` and `nms`, and all that calls them, stay on an XLA device.

    It lasts for the process, reaches names that were imported earlier, and changes nothing on other devices.
    """
    _kernels()


@cache
def _kernels() -> torch.library.Library:
    """The kernels stay registered for as long as the cache holds this library."""
    library = torch.library.Library("torchvision", "IMPL")
    # Ours is made of differentiable ops, so it takes the place of torchvision's autograd rule too.
    library.impl("roi_align", _roi_align, "AutogradXLA")
    library.impl("roi_align", _roi_align, "XLA")
    library.impl("nms", nms, "AutogradXLA")
    library.impl("nms", nms, "XLA")
    return library


def _roi_align(input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    return roi_align(input, rois, (height, width), scale, ratio, aligned)
