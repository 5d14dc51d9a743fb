"""What torchvision's transform does to a batch, split between the host (resize) and the graph (normalise).

The model's `transform` module holds the settings, so users can change or replace it as they do in torchvision.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from tpu_detection.core.canvas import Size, default_canvases, round_up, smallest_canvas
from tpu_detection.core.structures import ImageBatch
from tpu_detection.errors import InputError
from tpu_detection.ops.select import positions

_UNRESIZED_CANVAS_STEP = 128


def normalize(transform: GeneralizedRCNNTransform, images: ImageBatch) -> Tensor:
    """Normalised pixels [B, C, H, W], with zeros in the padding."""
    pixels = images.pixels.float() / 255 if images.pixels.dtype == torch.uint8 else images.pixels
    if len(transform.image_mean) not in (1, pixels.shape[1]) and pixels.shape[1] != 1:
        raise InputError(
            f"The images have {pixels.shape[1]} channels, but image_mean has {len(transform.image_mean)}. Convert "
            "them to RGB, or pass image_mean and image_std with a value a channel and replace the first convolution."
        )
    mean, std = (pixels.new_tensor(each)[:, None, None] for each in (transform.image_mean, transform.image_std))
    height, width = images.sizes[:, None, None, None].unbind(-1)
    inside = (positions(pixels.shape[2], pixels)[:, None] < height) & (positions(pixels.shape[3], pixels) < width)
    return torch.where(inside, (pixels - mean) / std, 0)


def canvas_for(transform: GeneralizedRCNNTransform, sizes: Sequence[Size]) -> Size:
    """The default canvas for resized images of these sizes."""
    multiple = transform.size_divisible
    height, width = map(max, zip(*sizes, strict=True))
    if transform.fixed_size is not None:
        return round_up(height, multiple), round_up(width, multiple)
    canvases = default_canvases(transform.min_size, transform.max_size, multiple)
    # Where the user skips resizing, an image can exceed them all. Coarse steps keep the compiles few.
    step = round_up(_UNRESIZED_CANVAS_STEP, multiple)
    if max(height, width) > max(canvases[0]):
        return round_up(height, step), round_up(width, step)
    return smallest_canvas(sizes, canvases)
