"""Put a traced network into a graph that is being built."""

import hashlib
from collections.abc import Callable

import onnx
from onnx import helper

from tpu_detection.core.canvas import Size
from tpu_detection.exports.onnx import pooling, winograd
from tpu_detection.exports.onnx.builder import Graph, Value
from tpu_detection.exports.onnx.tracing import Network


def run_network(
    graph: Graph,
    network: Network,
    canvas: Size,
    pixels: Value,
    sizes: Value,
    choose_slots: Callable[[dict[str, Value]], Value],
    *,
    is_static: bool,
) -> dict[str, Value]:
    """Add the network's nodes, and return its outputs by name. The graph must be sorted afterwards.

    choose_slots: takes the outputs, and returns the slots that get masks or keypoints.
    canvas: a typical one.
    is_static: whether shapes may not follow the data. Such a graph also keeps its convolutions as they are.
    """
    prefix = graph.new_name("network")
    names = {"": ""} | {tensor.name: _shared(graph, tensor) for tensor in network.graph.initializer}

    def renamed(name: str) -> str:
        return names.get(name, f"{prefix}/{name}")

    rows, columns = (graph.Shape(pixels, start=axis, end=axis + 1) / network.step for axis in (2, 3))
    shape = graph.Concat([1, -1], rows, [network.step], columns, [network.step], axis=0)
    graph.name_as(graph.Reshape(pixels, shape), renamed("blocks"))
    graph.name_as(sizes, renamed("sizes"))
    if not is_static:
        traced = (*network.graph.input, *network.graph.value_info)
        graph.known_shapes += [
            helper.make_value_info(renamed(each.name), each.type) for each in traced if each.name not in names
        ]
    shapes = {} if is_static else network.shapes(canvas)
    for original in network.graph.node:
        (node := onnx.NodeProto()).CopyFrom(original)
        _rename(node, renamed)
        maps, weight, *_ = (shapes.get(name, ()) for name in (*original.input, "", ""))
        if node.op_type == "Conv" and winograd.pays(node, maps, weight):
            winograd.convolve(graph, node, weight)
        elif node.op_type == pooling.PLACEHOLDER:
            pooling.fill_in(graph, node, is_static=is_static)
        else:
            graph.nodes.append(node)
    types = {
        each.name: helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in network.graph.output
    }
    outputs = {name: Value(graph, renamed(name), dtype.name) for name, dtype in types.items()}
    graph.name_as(choose_slots(outputs), renamed("slots"))
    return outputs


def _shared(graph: Graph, tensor: onnx.TensorProto) -> str:
    """Store a tensor under a name that comes from its content, so that the networks of several canvases share it."""
    (stored := onnx.TensorProto()).CopyFrom(tensor)
    for field in ("name", "doc_string", "metadata_props"):
        stored.ClearField(field)
    stored.name = f"weight.{hashlib.sha256(stored.SerializeToString()).hexdigest()[:16]}"
    graph.initializers[stored.name] = stored
    return stored.name


def _rename(node: onnx.NodeProto, renamed: Callable[[str], str]) -> None:
    node.name = renamed(node.name)
    for names in (node.input, node.output):
        names[:] = [renamed(name) for name in names]
    for inner in (each.g for each in node.attribute if each.HasField("g")):
        inner.ClearField("value_info")
        for value in (*inner.input, *inner.output, *inner.initializer):
            value.name = renamed(value.name)
        for each in inner.node:
            _rename(each, renamed)
