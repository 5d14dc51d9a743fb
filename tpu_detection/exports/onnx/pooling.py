"""Pool from a pyramid with ONNX's RoiAlign. A trace holds one placeholder node, which each kind of file fills in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor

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

    is_static: whether shapes may not follow the data. Then every box is pooled from every map, and one result is kept.
    """
    boxes, level, *maps = (Value(graph, name, "float32") for name in placeholder.input)
    settings = {each.name: onnx.helper.get_attribute_value(each) for each in placeholder.attribute}
    scales, level = settings.pop("scales"), level.to("int64")

    def align(number: int, own_boxes: Value, like: Value) -> Value:
        options = settings | {"spatial_scale": scales[number], "coordinate_transformation_mode": "output_half_pixel"}
        return graph.RoiAlign(maps[number], own_boxes, like * 0, **options)

    if is_static or len(maps) == 1:
        pooled = align(0, boxes, level)
        for number in range(1, len(maps)):
            pooled = graph.Where(graph.Equal(level, number).unsqueeze(1, 2, 3), align(number, boxes, level), pooled)
    else:
        members = [graph.NonZero(graph.Equal(level, number))[0] for number in range(len(maps))]
        parts = [align(number, boxes[own], own) for number, own in enumerate(members)]
        order = graph.Concat(*members, axis=0)
        pooled = graph.Concat(*parts, axis=0)[graph.ScatterElements(order, order, graph.Range(0, graph.Size(order), 1))]
    graph.name_as(pooled, placeholder.output[0])
