"""RoIAlign over a feature pyramid, on padded boxes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torchvision.ops import MultiScaleRoIAlign

from tpu_detection.backend import is_static_bf16
from tpu_detection.errors import InputError
from tpu_detection.ops.boxes import area
from tpu_detection.ops.plane import Plane, pack
from tpu_detection.ops.pooling import pool

# torchvision adds this to a box's log2 size before rounding it down to a level.
_LEVEL_EPSILON = 1e-6


class PoolerSettings(NamedTuple):
    """The attributes of a `MultiScaleRoIAlign` that pooling reads."""

    featmap_names: Sequence[str]
    output_size: Sequence[int]
    sampling_ratio: int
    canonical_scale: int
    canonical_level: int


Pooler: TypeAlias = MultiScaleRoIAlign | PoolerSettings


class Pyramid(NamedTuple):
    maps: Mapping[str, Tensor]
    """[B, C, H, W] each, finest first."""
    plane: Plane

    @staticmethod
    def of(maps: Mapping[str, Tensor]) -> "Pyramid":
        return Pyramid(maps, pack(list(maps.values())))

    @staticmethod
    def for_heads(maps: Mapping[str, Tensor]) -> "Pyramid":
        """Pack the maps for the heads, in bf16 under autocast. On a TPU float32 takes three times the cycles."""
        return Pyramid.of(
            {name: each.bfloat16() if is_static_bf16(each.device) else each for name, each in maps.items()}
        )

    def pool(self, pooler: Pooler, boxes: Tensor, height: int) -> Tensor:
        return pool_pyramid(pooler, self, boxes, height)


def pool_pyramid(pooler: Pooler, pyramid: Pyramid, boxes: Tensor, height: int) -> Tensor:
    """Pool boxes [B, R, 4] with `pooler`'s settings. Returns [B, R, C, h, w].

    height: the height of the image that the features came from, which gives each level's scale.
    """
    wanted = pyramid_levels(pooler, pyramid.maps)
    places = tuple(place for name, place in zip(pyramid.maps, pyramid.plane.places, strict=True) if name in wanted)
    scales, level = scales_and_levels(pooler, list(wanted.values()), boxes, height)
    size = (pooler.output_size[0], pooler.output_size[1])
    return pool(replace(pyramid.plane, places=places), scales, boxes, level, size, pooler.sampling_ratio)


def scales_and_levels(pooler: Pooler, maps: Sequence[Tensor], boxes: Tensor, height: int) -> tuple[list[float], Tensor]:
    """Return each map's scale, and the index [B, R] of the map that each box is pooled from."""
    depths = [round(math.log2(height / each.shape[2])) for each in maps]
    return [2.0**-depth for depth in depths], _levels(boxes, level_areas(pooler, depths)).clamp(max=len(maps) - 1)


def pyramid_levels(pooler: Pooler, maps: Mapping[str, Tensor]) -> dict[str, Tensor]:
    levels = {name: each for name, each in maps.items() if name in pooler.featmap_names}
    if not levels:
        raise InputError(
            f"The pooler asks for the feature maps {pooler.featmap_names}, but there are only {list(maps)}. "
            "Set its featmap_names to those. A backbone that returns one tensor gives it the name '0'."
        )
    return levels


def level_areas(pooler: Pooler, depths: Sequence[int]) -> list[float]:
    """Return the areas at which a box moves up a level. depths: log2 of each level's stride."""
    upper = range(depths[0] + 1, depths[-1] + 1)
    return [(pooler.canonical_scale * 2 ** (depth - pooler.canonical_level - _LEVEL_EPSILON)) ** 2 for depth in upper]


def _levels(boxes: Tensor, areas: Sequence[float]) -> Tensor:
    """Count the boundaries that each box's area passes. XLA's log2 is inexact at powers of two."""
    boundaries = boxes.new_tensor([math.inf, *areas])
    return (area(boxes.unbind(-1))[..., None] >= boundaries).sum(-1, dtype=torch.int32)
