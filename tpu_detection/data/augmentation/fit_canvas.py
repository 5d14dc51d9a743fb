"""Flip, resize and crop an example. The result always fits its canvas, so nothing recompiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

from tpu_detection.config import AugmentConfig
from tpu_detection.core.canvas import Size
from tpu_detection.core.resizing import resize_image
from tpu_detection.core.rle import MaskCrop
from tpu_detection.core.specs import InputSpec
from tpu_detection.data.augmentation import objects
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


def rasterised(example: Example) -> Fitted:
    """Turn the masks of an example on its canvas into rasters."""
    if example.masks is None:
        return Fitted(**vars(example))
    rows, columns = map(np.arange, objects.size_of(example))
    masks = np.empty((len(example.boxes), RASTER, RASTER), np.uint8)
    windows = np.empty((len(example.boxes), 4), np.float32)
    for i, mask in enumerate(example.masks):
        masks[i], windows[i] = rasterise(mask, rows, columns)
    return Fitted(**vars(example) | {"masks": torch.from_numpy(masks)}, mask_windows=torch.from_numpy(windows))


@dataclass
class FitCanvas:
    """Resamples the pixels and the masks once, for the flips, the resize and the crop together."""

    settings: AugmentConfig
    inputs: InputSpec
    flip_order: tuple[int, ...] | None
    canvas: Size

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        """Place the example on the canvas. As in torchvision, a crop only clips the boxes that it cuts."""
        return _placed(
            example, self._draw_placement(example, self.canvas, rng, is_whole=True), self.inputs, self.flip_order
        )

    def piece(self, example: Example, most: Size, rng: np.random.Generator, is_whole: bool = False) -> Example:
        """Return a random part of the resized example, at most of the size `most`, without slivers of objects.

        is_whole: whether to shrink an image whose usual size exceeds the canvas.
        """
        flip_x, flip_y, size, top, left, crop = self._draw_placement(example, most, rng, is_whole)
        # Cutting first spares resizing the pixels and masks that do not show.
        factors = np.divide(size, original := objects.size_of(example))
        lengths = np.ceil(np.divide(crop, factors)).astype(int).clip(1, original)
        top, left = np.minimum(np.rint((top, left) / factors).astype(int), original - lengths).tolist()
        part = objects.cropped(example, top, left, tuple(lengths.tolist()))
        part.image = part.image.permute(1, 2, 0).contiguous().permute(2, 0, 1)  # This layout resizes fastest.
        return _placed(part, Placement(flip_x, flip_y, crop, 0, 0, crop), self.inputs, self.flip_order)

    def _draw_placement(self, example: Example, most: Size, rng: np.random.Generator, is_whole: bool) -> Placement:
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
            if is_whole and (size[0] > canvas[0] or size[1] > canvas[1]):  # A transform changed the image's shape.
                size = _scaled((height, width), fitted)
            if settings.scale_jitter:
                size = _scaled(size, rng.uniform(*settings.scale_jitter))
        crop = min(size[0], most[0]), min(size[1], most[1])
        top, left = (int(rng.integers(size[axis] - crop[axis] + 1)) for axis in range(2))
        return Placement(flip_x, flip_y, size, top, left, crop)


def shrunk(example: Example, factor: float, inputs: InputSpec) -> Example:
    size = _scaled(objects.size_of(example), factor)
    return _placed(example, Placement(False, False, size, 0, 0, size), inputs)


def _placed(
    example: Example, placement: Placement, inputs: InputSpec, flip_order: Sequence[int] | None = None
) -> Example:
    original, masks, keypoints = objects.size_of(example), None, None
    boxes = _place_boxes(example.boxes, original, placement)
    if example.masks is not None:
        rows = _source_pixels(original[0], placement.size[0], placement.flip_y)[placement.top :]
        columns = _source_pixels(original[1], placement.size[1], placement.flip_x)[placement.left :]
        masks = (_place_mask(each, rows[: placement.crop[0]], columns[: placement.crop[1]]) for each in example.masks)
    if example.keypoints is not None:
        keypoints = _place_keypoints(example.keypoints, original, placement)
        if placement.flip_x != placement.flip_y:
            keypoints = keypoints[:, list(flip_order or ())]
    placed = Example(_place_image(example.image, placement, inputs), boxes, example.labels, masks, keypoints)
    return objects.selected(placed, (boxes[:, 2:] > boxes[:, :2]).all(dim=1))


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
    return corners.clamp(min=0).minimum(torch.tensor(placement.crop[::-1])).reshape(-1, 4)


def _place_keypoints(keypoints: Tensor, original: Size, placement: Placement) -> Tensor:
    points = _place_points(keypoints[..., :2], original, placement)
    return objects.visible(torch.cat([points, keypoints[..., 2:]], dim=-1), placement.crop)


def _place_mask(mask: MaskCrop, rows: np.ndarray, columns: np.ndarray) -> MaskCrop:
    """Return `whole_mask[rows][:, columns]`, at the cost of the object alone."""
    rows, columns = rows - mask.top, columns - mask.left
    down = np.flatnonzero((rows >= 0) & (rows < mask.pixels.shape[0]))
    across = np.flatnonzero((columns >= 0) & (columns < mask.pixels.shape[1]))
    if not (len(down) and len(across)):
        return MaskCrop(np.zeros((0, 0), bool), 0, 0)
    return MaskCrop(mask.pixels.take(columns[across], axis=1)[rows[down]], int(down[0]), int(across[0]))


def _source_pixels(length: int, resized: int, flip: bool) -> np.ndarray:
    """Return the pixel that torchvision's resize of a mask copies to each position along one axis."""
    ramp = torch.arange(length, dtype=torch.float32)[None, None, None]
    source = torch.nn.functional.interpolate(ramp, (1, resized))[0, 0, 0].long().numpy()
    return length - 1 - source if flip else source
