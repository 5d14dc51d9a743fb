"""Pool from a pyramid in ONNX. A trace holds one placeholder node, which each kind of file fills in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from tpu_detection.core.canvas import Size
from tpu_detection.exports.onnx.builder import Graph, Value
from tpu_detection.ops.pyramid import Pooler, pyramid_levels, scales_and_levels

PLACEHOLDER = "PoolPyramid"


class OnnxPyramid(NamedTuple):
    """This stands in for a `Pyramid` of one image while the model is traced."""

    maps: Mapping[str, Tensor]

    @staticmethod
    def of(maps: Mapping[str, Tensor]) -> Any:
        return OnnxPyramid(maps)

    def pool(self, pooler: Pooler, boxes: Tensor, height: int) -> Tensor:
        maps, (rows, columns) = list(pyramid_levels(pooler, self.maps).values()), pooler.output_size
        scales, level = scales_and_levels(pooler, maps, boxes, height)
        settings = {"output_height": rows, "output_width": columns, "sampling_ratio": max(pooler.sampling_ratio, 0)}
        return torch.onnx.ops.symbolic(
            f"tpu_detection::{PLACEHOLDER}",
            [boxes[0], level[0], *maps],
            settings | {"scales": scales},
            dtype=torch.float32,
            shape=(boxes.shape[1], maps[0].shape[1], rows, columns),
            version=1,
        )[None]


def fill_in(graph: Graph, placeholder: onnx.NodeProto, *, is_static: bool) -> None:
    """Add the nodes that compute the placeholder's result.

    is_static: whether the file may have no loop. Then RoiAlign pools every box from every map, and one result is kept.
    """
    boxes, level, *maps = (Value(graph, name, "float32") for name in placeholder.input)
    settings = {each.name: onnx.helper.get_attribute_value(each) for each in placeholder.attribute}
    scales, level = settings.pop("scales"), level.to("int64")
    if is_static or not settings["sampling_ratio"]:
        settings["coordinate_transformation_mode"] = "output_half_pixel"
        pooled, *others = (
            graph.RoiAlign(each, boxes, level * 0, spatial_scale=scale, **settings)
            for each, scale in zip(maps, scales, strict=True)
        )
        for number, other in enumerate(others, 1):
            pooled = graph.Where(graph.Equal(level, number).unsqueeze(1, 2, 3), other, pooled)
    else:
        scaled = boxes * graph.constant(scales, "float32")[level].unsqueeze(1)
        bins = settings["output_height"], settings["output_width"]
        pooled = _by_taps(graph, maps, scaled, level, bins, settings["sampling_ratio"])
    graph.name_as(pooled, placeholder.output[0])


def _by_taps(graph: Graph, maps: list[Value], boxes: Value, level: Value, bins: Size, samples: int) -> Value:
    """Pool boxes [R, 4], in cells of their own maps. Unlike RoiAlign, it reads a cell's channels at once."""
    table = graph.Concat(*(graph.Flatten(graph.Transpose(each, perm=[0, 2, 3, 1]), axis=3) for each in maps), axis=0)
    sizes = graph.Concat(*(graph.Shape(each, start=2).unsqueeze(0) for each in maps), axis=0)
    offsets = graph.CumSum(graph.ReduceProd(sizes, [1], keepdims=0), 0, exclusive=1)[level].unsqueeze(1, 2)
    sides, edges = graph.Transpose(sizes[level]).unsqueeze(2, 3), graph.Transpose(boxes).unsqueeze(2, 3)

    def taps(axis: int) -> tuple[Value, Value]:
        """Return the cells that each bin reads along an axis and their weights, [R, bins, 2 * samples]."""
        start, side, count = edges[1 - axis], sides[axis].to("float32"), bins[axis] * samples
        places = start + graph.Max(edges[3 - axis] - start, 1) * ((np.arange(count) + 0.5) / count).reshape(-1, samples)
        share, places = (places <= side).to("float32") / samples, graph.Min(places, side - 1)
        low = graph.Floor(places)
        weights = graph.Concat(low + 1 - places, places - low, axis=2) * graph.Concat(share, share, axis=2)
        return graph.Concat(low, graph.Ceil(places), axis=2).to("int64"), weights

    (y, down), (x, across) = taps(0), taps(1)
    cells = graph.Reshape((offsets + y * sides[1]).unsqueeze(2, 4) + x.unsqueeze(1, 3), [0, *bins, -1])
    weights = graph.Reshape(down.unsqueeze(2, 4) * across.unsqueeze(1, 3), [0, *bins, 1, -1])

    def pool(box: Value) -> list[Value]:
        """Pool one box, whose cells fit the CPU's cache."""
        return [graph.Transpose(graph.Squeeze(graph.MatMul(weights[box], table[cells[box]]), [2]), perm=[2, 0, 1])]

    return graph.loop(graph.Size(level), pool)[0]
