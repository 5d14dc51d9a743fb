"""Flip, resize and crop an example. The result always fits its canvas, so nothing recompiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode, functional
from torchvision.tv_tensors import BoundingBoxFormat

from tpu_detection.config import AugmentConfig
from tpu_detection.core.canvas import Size
from tpu_detection.core.resizing import resize_image
from tpu_detection.core.specs import InputSpec
from tpu_detection.data.augmentation.transform import Transform
from tpu_detection.data.loading.examples import Example
from tpu_detection.data.loading.mask_rasters import RASTER, rasterise

LARGE_SCALE_RANGE = (0.1, 2.0)


class Placement(NamedTuple):
    """Flip, resize to `size`, then cut out `crop` with its corner at `top` and `left`."""

    flip_x: bool
    flip_y: bool
    size: Size
    top: int
    left: int
    crop: Size


@dataclass
class Fitted(Example):
    """An example on its canvas. Its masks are small rasters, each of which covers one of `mask_windows`."""

    mask_windows: Tensor | None = None


@dataclass
class FitCanvas(Transform):
    """Resamples the pixels and the masks once, for the flips, the resize and the crop together."""

    settings: AugmentConfig
    inputs: InputSpec
    flip_order: tuple[int, ...] | None
    canvas: Size

    def __call__(self, example: Example, more: Sequence[Example], rng: np.random.Generator, step: int) -> Fitted:
        placement = self._draw_placement(example, rng)
        original = (example.image.shape[1], example.image.shape[2])
        target = {"boxes": _place_boxes(example.boxes, original, placement), "labels": example.labels}
        if example.masks is not None:
            rows = _source_pixels(original[0], placement.size[0], placement.flip_y)[placement.top :]
            columns = _source_pixels(original[1], placement.size[1], placement.flip_x)[placement.left :]
            masks = np.empty((len(example.boxes), RASTER, RASTER), np.uint8)
            windows = np.empty((len(example.boxes), 4), np.float32)
            for i, mask in enumerate(example.masks):
                masks[i], windows[i] = rasterise(mask, rows[: placement.crop[0]], columns[: placement.crop[1]])
            target |= {"masks": torch.from_numpy(masks), "mask_windows": torch.from_numpy(windows)}
        if example.keypoints is not None:
            keypoints = _place_keypoints(example.keypoints, original, placement)
            mirrored = placement.flip_x != placement.flip_y
            target["keypoints"] = keypoints[:, list(self.flip_order or ())] if mirrored else keypoints
        in_crop = (target["boxes"][:, 2:] > target["boxes"][:, :2]).all(dim=1)
        objects = {key: value[in_crop] for key, value in target.items()}
        return Fitted(_place_image(example.image, placement, self.inputs), **objects)

    def _draw_placement(self, example: Example, rng: np.random.Generator) -> Placement:
        settings, canvas = self.settings, self.canvas
        may_flip = example.keypoints is None or self.flip_order is not None
        flip_x = rng.random() < settings.horizontal_flip and may_flip
        flip_y = rng.random() < settings.vertical_flip and may_flip

        height, width = example.image.shape[1:]
        fitted = min(canvas[0] / height, canvas[1] / width)
        if settings.large_scale_jitter:
            size = _scaled((height, width), fitted * rng.uniform(*LARGE_SCALE_RANGE))
        else:
            size = self.inputs.resized((height, width), int(rng.choice(self.inputs.min_sizes)))
            if size[0] > canvas[0] or size[1] > canvas[1]:  # A transform changed the image's shape.
                size = _scaled((height, width), fitted)
            if settings.scale_jitter:
                size = _scaled(size, rng.uniform(*settings.scale_jitter))
        crop = min(size[0], canvas[0]), min(size[1], canvas[1])
        top, left = (int(rng.integers(size[axis] - crop[axis] + 1)) for axis in range(2))
        return Placement(flip_x, flip_y, size, top, left, crop)


def _scaled(size: Size, factor: float) -> Size:
    return max(int(size[0] * factor), 1), max(int(size[1] * factor), 1)


def _place_image(image: Tensor, placement: Placement, inputs: InputSpec) -> Tensor:
    # Flipping last gives the same result with less work.
    image = resize_image(image, placement.size, inputs.resampling)
    if placement.flip_x:
        image = functional.horizontal_flip(image)
    if placement.flip_y:
        image = functional.vertical_flip(image)
    return functional.crop(image, placement.top, placement.left, *placement.crop)


def _place_points(points: Tensor, original: Size, placement: Placement) -> Tensor:
    """Move points of shape [..., 2], which are x and y."""
    extent = torch.tensor(original[::-1])
    flipped = torch.where(torch.tensor([placement.flip_x, placement.flip_y]), extent - points, points)
    return flipped * (torch.tensor(placement.size[::-1]) / extent) - torch.tensor([placement.left, placement.top])


def _place_boxes(boxes: Tensor, original: Size, placement: Placement) -> Tensor:
    corners = _place_points(boxes.reshape(-1, 2, 2), original, placement).sort(dim=1).values
    return functional.clamp_bounding_boxes(
        corners.reshape(-1, 4), BoundingBoxFormat.XYXY, placement.crop, clamping_mode="hard"
    )


def _place_keypoints(keypoints: Tensor, original: Size, placement: Placement) -> Tensor:
    points = _place_points(keypoints[..., :2], original, placement)
    # The slack keeps a point on the image's edge from being lost to rounding.
    in_crop = ((points > -1e-3) & (points < torch.tensor(placement.crop[::-1]) + 1e-3)).all(dim=-1, keepdim=True)
    visibility = keypoints[..., 2:]
    return torch.where(in_crop & (visibility > 0), torch.cat([points, visibility], dim=-1), 0.0)


def _source_pixels(length: int, resized: int, flip: bool) -> np.ndarray:
    """Return the pixel that torchvision's resize of a mask copies to each position along one axis."""
    ramp = torch.arange(length, dtype=torch.float32)[None, None]
    source = functional.resize(ramp, [1, resized], InterpolationMode.NEAREST)[0, 0].long().numpy()
    return length - 1 - source if flip else source
