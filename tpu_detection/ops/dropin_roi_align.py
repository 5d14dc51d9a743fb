"""RoIAlign with torchvision's signatures, for float and quantized features."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Union

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.jit.annotations import BroadcastingList2

from tpu_detection.backend import constant, is_static
from tpu_detection.core.canvas import Size
from tpu_detection.errors import InputError
from tpu_detection.ops.plane import pack
from tpu_detection.ops.pooling import pool
from tpu_detection.ops.pyramid import PoolerSettings, Pyramid, pool_pyramid, pyramid_levels

Boxes = Tensor | Sequence[Tensor]
"""[K, 5] of image index, x1, y1, x2, y2, or one [L, 4] tensor for each image."""


class BadBoxShape(InputError, AssertionError):
    """A wrong shape. It is also an AssertionError, which is what torchvision raises and callers may catch."""


def roi_align(
    input: Tensor,
    boxes: Union[Tensor, list[Tensor]],  # noqa: UP007  TorchScript's spelling.
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Run torchvision's `roi_align` on any device. input: [N, C, H, W]. Returns [K, C, *output_size] of its type."""
    if torch.jit.is_scripting():
        return torchvision.ops.roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)
    else:
        return _roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)


@torch.fx.wrap
def _roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: int | Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    if torch.jit.is_tracing():  # It would record the kernel for these very boxes.
        return torchvision.ops.roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)
    if input.is_quantized:
        return _roi_align_qtensor(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)
    if not input.is_floating_point():
        raise InputError(f"input is {input.dtype}. Pass floats, or call quantized_roi_align for int8 and uint8.")
    if not isinstance(boxes, Tensor):  # torchvision ignores empty entries past the last image.
        boxes = [each for index, each in enumerate(boxes) if index < len(input) or len(each)]
    _check_boxes(input, boxes)
    size = _pair(output_size)
    features = _at_least_float32(input)
    if sum(map(len, [boxes] if isinstance(boxes, Tensor) else boxes)) == 0:
        return _no_rois(input, size)

    def pool_from(maps: Sequence[Tensor], boxes: Tensor, index: Tensor | None = None) -> Tensor:
        index = torch.zeros_like(boxes[..., 0], dtype=torch.int32) if index is None else index
        boxes = boxes.to(features.dtype)
        return pool(pack(maps), [spatial_scale] * len(maps), boxes, index, size, sampling_ratio, aligned)

    if not isinstance(boxes, Tensor):
        return _unpadded(pool_from([features[: len(boxes)]], _padded(boxes)), boxes).to(input.dtype).contiguous()

    image, corners = boxes[:, 0].int(), boxes[None, :, 1:]
    known = (image >= constant(0, image)) & (image < constant(len(input), image))
    if is_static(input.device):
        # Reading the indices would end the graph, so a wrong one shows as NaN.
        pooled = torch.where(
            known[:, None, None, None], pool_from(features.split(1), corners, image[None])[0], torch.nan
        )
    elif not torch.compiler.is_compiling() and not known.all():
        raise InputError(
            f"A box names image {int(image[~known][0])}, but input has {len(input)} images. The first of a box's "
            "five numbers is its image's index, counted from 0."
        )
    elif sampling_ratio > 0 or len(input) == 1 or torch.compiler.is_compiling():
        pooled = pool_from(features.split(1), corners, image[None])[0]
    else:
        # Dense weights cost as much as the maps are large, so show each box only its own image.
        pooled = features.new_empty(len(boxes), input.shape[1], *size)
        for index in image.unique().tolist():
            pooled[image == index] = pool_from([features[index, None]], corners[:, image == index])[0]
    return pooled.to(input.dtype).contiguous()


def quantized_roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    scale: float,
    zero_point: int,
) -> Tensor:
    """Run `roi_align` on int8 or uint8 features that stand for `(input - zero_point) * scale`. Boxes are floats.

    The result has the same type, scale and zero point.
    """
    if input.dtype not in (torch.int8, torch.uint8):
        raise InputError(f"input is {input.dtype}, not int8 or uint8. Call roi_align for floats and quantized tensors.")
    limits = torch.iinfo(input.dtype)
    if not scale > 0 or not limits.min <= zero_point <= limits.max:
        raise InputError(
            f"scale={scale} and zero_point={zero_point} do not describe {input.dtype} values. The scale must be "
            f"positive, and the zero point between {limits.min} and {limits.max}."
        )
    # Pooling is linear and the result keeps the scale, so the scale cancels.
    steps = _roi_align(input.float() - zero_point, boxes, output_size, spatial_scale, sampling_ratio, aligned)
    return _to_integers(steps, zero_point, input.dtype)


class RoIAlign(torchvision.ops.RoIAlign):
    """`roi_align` as a module, with the arguments of `torchvision.ops.RoIAlign`."""

    def forward(self, input: Tensor, rois: Union[Tensor, list[Tensor]]) -> Tensor:  # noqa: UP007
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)


class MultiScaleRoIAlign(torchvision.ops.MultiScaleRoIAlign):
    """`torchvision.ops.MultiScaleRoIAlign` on any device. It infers the levels' scales at every call."""

    def forward(self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]) -> Tensor:
        return _multiscale_roi_align(
            x,
            boxes,
            image_shapes,
            self.featmap_names,
            self.output_size,
            self.sampling_ratio,
            self.canonical_scale,
            self.canonical_level,
        )

    def __prepare_scriptable__(self) -> torchvision.ops.MultiScaleRoIAlign:
        scale, level = self.canonical_scale, self.canonical_level
        return torchvision.ops.MultiScaleRoIAlign(
            self.featmap_names, self.output_size, self.sampling_ratio, canonical_scale=scale, canonical_level=level
        )


@torch.fx.wrap
def _multiscale_roi_align(
    x: Mapping[str, Tensor], boxes: Sequence[Tensor], image_shapes: Sequence[Size], *settings: Any
) -> Tensor:
    pooler = PoolerSettings(*settings)
    levels = pyramid_levels(pooler, x)
    finest = next(iter(levels.values()))
    _check_boxes(finest, boxes)
    if sum(map(len, boxes)) == 0:
        return _no_rois(finest, _pair(pooler.output_size))
    levels = {name: _at_least_float32(level[: len(boxes)]) for name, level in levels.items()}
    padded = _padded(boxes).to(torch.promote_types(finest.dtype, torch.float32))
    pooled = pool_pyramid(pooler, Pyramid.of(levels), padded, max(height for height, _ in image_shapes))
    return _unpadded(pooled, boxes).to(finest.dtype).contiguous()


def _roi_align_qtensor(input: Tensor, boxes: Boxes, *settings: Any) -> Tensor:
    if input.qscheme() != torch.per_tensor_affine:
        raise InputError("input is quantized per channel. Quantize it with torch.quantize_per_tensor.")
    boxes = _dequantized(boxes) if isinstance(boxes, Tensor) else [_dequantized(each) for each in boxes]
    integers, zero_point = input.int_repr(), input.q_zero_point()
    exact = torch.float64 if input.dtype == torch.qint32 else torch.float32
    steps = _roi_align(integers.to(exact) - zero_point, boxes, *settings)
    pooled = _to_integers(steps, zero_point, integers.dtype)
    return torch._make_per_tensor_quantized_tensor(pooled, input.q_scale(), zero_point)


def _dequantized(boxes: Tensor) -> Tensor:
    return boxes.dequantize() if boxes.is_quantized else boxes


def _to_integers(steps: Tensor, zero_point: int, dtype: torch.dtype) -> Tensor:
    return (steps.round() + zero_point).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _at_least_float32(features: Tensor) -> Tensor:
    """Upcast the features. torchvision also pools in float32 under autocast, and casts the result back."""
    return features.to(torch.promote_types(features.dtype, torch.float32))


def _no_rois(input: Tensor, size: Size) -> Tensor:
    """Return an empty result that autograd still ties to `input`."""
    return input[:0, :, :1, :1].expand(-1, -1, *size)


def _padded(boxes: Sequence[Tensor]) -> Tensor:
    most = max(map(len, boxes))
    return torch.stack([F.pad(each, (0, 0, 0, most - len(each))) for each in boxes])


def _unpadded(pooled: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    if all(len(each) == pooled.shape[1] for each in boxes):
        return pooled.flatten(0, 1)
    return torch.cat([row[: len(each)] for row, each in zip(pooled, boxes, strict=True)])


def _pair(output_size: int | Sequence[int]) -> Size:
    size = tuple(map(int, output_size)) if isinstance(output_size, Iterable) else (int(output_size),) * 2
    if len(size) != 2 or min(size) < 1:
        raise InputError(f"output_size is {output_size}. Pass a positive integer, or a height and a width.")
    return size[0], size[1]


def _check_boxes(input: Tensor, boxes: Boxes) -> None:
    if input.dim() != 4:
        raise InputError(f"input has shape {list(input.shape)}, but must be [N, C, H, W].")
    tensors, columns = ([boxes], 5) if isinstance(boxes, Tensor) else (boxes, 4)
    for each in tensors:
        if each.dim() != 2 or each.shape[1] != columns:
            raise BadBoxShape(
                f"boxes has a tensor of shape {list(each.shape)}. Pass one [K, 5] tensor of image index, x1, y1, "
                "x2, y2, or a list with an [L, 4] tensor for each image."
            )
        if each.device != input.device:
            raise InputError(f"boxes are on {each.device} and input is on {input.device}. Move the boxes there.")
    if columns == 4 and len(tensors) > len(input):
        raise InputError(f"boxes is a list for {len(tensors)} images, but input has {len(input)}. Pass one per image.")
