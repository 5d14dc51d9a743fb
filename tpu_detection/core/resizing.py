"""Resize an image's pixels on the host, as a model's `Resampling` says."""

import torch
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode, functional

from tpu_detection.core.canvas import Size
from tpu_detection.core.specs import Resampling

_MODES = {
    "nearest": InterpolationMode.NEAREST_EXACT,
    "bilinear": InterpolationMode.BILINEAR,
    "bicubic": InterpolationMode.BICUBIC,
}


def resize_image(image: Tensor, size: Size, resampling: Resampling) -> Tensor:
    """Resize an image [C, H, W], and keep its type."""
    return functional.resize(image, list(size), _MODES[resampling.filter], antialias=resampling.antialias)


def resize_to_floats(image: Tensor, size: Size, resampling: Resampling) -> Tensor:
    """Resize an image [C, H, W] of bytes, or of floats in 0..1, to floats in 0..1.

    The processors that antialias resize the bytes. RF-DETR's, like torchvision's detectors, resizes the floats.
    """
    if image.dtype == torch.uint8 and not resampling.antialias:
        image = image.float().div_(255)
    resized = resize_image(image, size, resampling)
    return resized / 255 if resized.dtype == torch.uint8 else resized


def as_stored(image: Tensor) -> Tensor:
    """Return the bytes that an image of floats was made from, or else the image itself."""
    if image.requires_grad or image.dtype != torch.float32:
        return image
    stored = (image * 255).round_().clamp_(0, 255)
    return stored.byte() if torch.allclose(stored / 255, image, rtol=0, atol=1e-6) else image
