"""Give torchvision's own `roi_align` and `nms` kernels for a TPU."""

from functools import cache

import torch
from torch import Tensor

from tpu_detection.backend import dispatch_keys
from tpu_detection.ops.dropin_nms import nms
from tpu_detection.ops.dropin_roi_align import roi_align


def patch_torchvision() -> None:
    """Make `torchvision.ops.roi_align` and `nms`, and all that calls them, run on torch_xla and on TorchTPU.

    It lasts for the process, reaches names that were imported earlier, and changes nothing on other devices.
    """
    _kernels()


@cache
def _kernels() -> torch.library.Library:
    """Register the kernels. They stay registered for as long as the cache holds the returned library."""
    library = torch.library.Library("torchvision", "IMPL")
    # Ours is made of differentiable ops, so it takes the place of torchvision's autograd rule too.
    for key in dispatch_keys():
        library.impl("roi_align", _roi_align, key)
        library.impl("nms", nms, key)
    return library


def _roi_align(input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    return roi_align(input, rois, (height, width), scale, ratio, aligned)
