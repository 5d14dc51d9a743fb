"""Compute a wide 3x3 convolution with a quarter of the multiplications, by Winograd's F(4x4, 3x3).

ONNX Runtime convolves directly on a CPU, and the 3x3 layers of an FPN and its heads are most of a detector's work.
The matrices are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015).
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from tpu_detection.exports.onnx.builder import Graph, Value

_TILE, _PATCH = 4, 6
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]

_PLAIN = {"group": 1, "strides": [1, 1], "dilations": [1, 1], "pads": [1, 1, 1, 1]}
_LEAST_CHANNELS, _LEAST_CELLS = 128, 256
"""Below these, the transforms and the larger weights cost more than they save."""


def pays(conv: onnx.NodeProto, maps: Sequence[int], weight: Sequence[int]) -> bool:
    """True if `convolve` can replace the node, and is faster for an input and a weight of these shapes."""
    settings = {each.name: onnx.helper.get_attribute_value(each) for each in conv.attribute}
    is_plain = list(weight[2:]) == [3, 3] and all(settings.get(key) == value for key, value in _PLAIN.items())
    return is_plain and min(weight[:2]) >= _LEAST_CHANNELS and math.prod(maps) >= _LEAST_CELLS * weight[1]


def convolve(graph: Graph, conv: onnx.NodeProto, weight_shape: Sequence[int]) -> None:
    """Add the nodes that compute a Conv's result. A runtime transforms the weights once, as it loads the file."""
    maps, weight, *bias = (Value(graph, name, "float32") for name in conv.input if name)
    outputs, inputs = weight_shape[:2]
    shape = graph.Shape(maps)
    batch, size = shape[0], shape[[2, 3]]
    tiles = (size + (_TILE - 1)) / _TILE
    padded = tiles * _TILE + 2

    def along(count: Value | int, axis: int, rank: int) -> Value:
        numbers = graph.Range(graph.constant(0), count, 1)
        return numbers.unsqueeze(*(each for each in range(rank) if each != axis))

    def transformed(matrix: np.ndarray | list[list[int]], values: Value, channels: int) -> Value:
        """Apply the matrix to both axes of each patch. values: [cells of a patch, patches, channels]."""
        both = np.kron(matrix, matrix).astype(np.float32)
        return graph.Reshape(graph.MatMul(both, graph.Flatten(values)), [len(both), -1, channels])

    # With the channels last, cutting patches and joining tiles are each one gather of whole rows.
    pads = graph.Concat([0, 1, 1, 0, 0], padded - size - 1, [0], axis=0)
    cells = graph.Reshape(graph.Pad(graph.Transpose(maps, perm=[0, 2, 3, 1]), pads), [-1, inputs])
    rows = along(batch, 2, 5) * padded[0] + along(tiles[0], 3, 5) * _TILE + along(_PATCH, 0, 5)
    places = rows * padded[1] + along(tiles[1], 4, 5) * _TILE + along(_PATCH, 1, 5)
    patches = transformed(_INPUT, cells[graph.Reshape(places, [_PATCH**2, -1])], inputs)
    kernels = graph.Reshape(graph.Transpose(weight, perm=[2, 3, 1, 0]), [9, inputs, outputs])
    kernels = transformed(_KERNEL, kernels, outputs)
    # ONNX Runtime packs a matrix of weights ahead of time, but not a stack of them.
    products = (graph.MatMul(patches[cell], kernels[cell]).unsqueeze(0) for cell in range(_PATCH**2))
    results = transformed(_OUTPUT, graph.Concat(*products, axis=0), outputs)

    y, x = along(size[0], 1, 3), along(size[1], 2, 3)
    in_tile = graph.Mod(y, _TILE) * _TILE + graph.Mod(x, _TILE)
    places = ((in_tile * batch + along(batch, 0, 3)) * tiles[0] + y / _TILE) * tiles[1] + x / _TILE
    joined = graph.Reshape(results, [-1, outputs])[places]
    graph.name_as(graph.Transpose(joined + bias[0] if bias else joined, perm=[0, 3, 1, 2]), conv.output[0])
