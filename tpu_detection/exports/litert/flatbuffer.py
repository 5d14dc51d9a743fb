"""Write a network as a full-integer LiteRT file.

LiteRT's converters choose their own ops and versions, and several of those are too new for the Edge TPU compiler.
Here each op has its first version that takes int8, and the weights stay inside the flatbuffer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tpu_detection.exports.litert.network import Layer, Network

_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "RESHAPE": 1}
_USUAL_VERSION = 2
_SCHEMA_VERSION, _FILE_IDENTIFIER = 3, b"TFL3"
_SAME_SCALE = ("max_pool", "double", "split_channels")
"""These only move values, so they keep their input's scale."""


def output_name(number: int, name: str) -> str:
    return f"{number:02d}_{name}"


def serialize(network: Network, ranges: Mapping[Layer, tuple[float, float]]) -> bytes:
    writer = _Writer(ranges)
    for layer in network.layers:
        writer.add(layer)
    graph = writer.graph
    graph.inputs, graph.outputs = [0], [writer.numbers[layer] for layer in network.outputs.values()]
    graph.tensors[0].name = "input"
    for number, (name, tensor) in enumerate(zip(network.outputs, graph.outputs, strict=True)):
        graph.tensors[tensor].name = output_name(number, name)
    builder = flatbuffers.Builder()
    builder.Finish(writer.model.Pack(builder), file_identifier=_FILE_IDENTIFIER)
    return bytes(builder.Output())


def _make(kind: str, **fields: Any) -> Any:
    table = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


class _Writer:
    def __init__(self, ranges: Mapping[Layer, tuple[float, float]]) -> None:
        self.graph = _make("SubGraph", tensors=[], operators=[], name="main")
        self.model = _make("Model", version=_SCHEMA_VERSION, operatorCodes=[], subgraphs=[self.graph])
        self.model.buffers = [_make("Buffer")]
        self.numbers: dict[Layer, int] = {}
        self._ranges = ranges
        self._codes: dict[str, int] = {}
        self._buffers: dict[bytes, int] = {}

    def add(self, layer: Layer) -> None:
        inputs = [self.numbers[each] for each in layer.inputs]
        batch, channels, height, width = layer.shape
        scale = self._quantization_of(inputs[0]) if layer.kind in _SAME_SCALE else self._quantization_for(layer)
        output = self.numbers[layer] = self._tensor([batch, height, width, channels], schema.TensorType.INT8, scale)
        # An activation needs no op of its own: its limits are the ends of the int8 range.
        match layer.kind:
            case "conv":
                self._convolution(layer, inputs[0], output)
            case "add" | "mul":
                self._op(layer.kind.upper(), inputs, output, f"{layer.kind.title()}Options")
            case "max_pool":
                window = {"filterHeight": layer.window, "filterWidth": layer.window, "padding": schema.Padding.VALID}
                source = self._padded(inputs[0], layer.padding)
                self._op("MAX_POOL_2D", [source], output, "Pool2DOptions", **window, **_strides(layer))
            case "double":
                size = self._integers([height, width])
                self._op("RESIZE_NEAREST_NEIGHBOR", [*inputs, size], output, "ResizeNearestNeighborOptions")
            case "mean":
                self._op("MEAN", [*inputs, self._integers([1, 2])], output, "ReducerOptions", keepDims=True)
            case "split_channels":
                self._op("RESHAPE", [*inputs, self._integers([batch, height, width, channels])], output, None)

    def _convolution(self, layer: Layer, source: int, output: int) -> None:
        assert layer.weight is not None and layer.bias is not None
        weight, bias = layer.weight.double().numpy(), layer.bias.double().numpy()
        input_scale = self._quantization_of(source).scale[0]
        # A channel of nearly no weights still needs a scale at which its bias fits 32 bits.
        scales = np.maximum(np.abs(weight).max((1, 2, 3)) / 127, np.abs(bias) / (input_scale * 2**30) + 1e-12)
        steps = np.rint(weight / scales[:, None, None, None]).astype(np.int8)
        steps, axis = (steps.transpose(1, 2, 3, 0), 3) if layer.depthwise else (steps.transpose(0, 2, 3, 1), 0)
        weights = self._constant(steps, schema.TensorType.INT8, _quantization(scales, 0, axis))
        bias_steps = np.rint(bias / (scales * input_scale)).astype(np.int32)
        biases = self._constant(bias_steps, schema.TensorType.INT32, _quantization(scales * input_scale, 0))

        # With a stride, LiteRT's own padding is lopsided where PyTorch's is even.
        is_same = layer.stride == 1 and 2 * layer.padding + 1 == weight.shape[2]
        inputs = [source if is_same else self._padded(source, layer.padding), weights, biases]
        options = {"padding": schema.Padding.SAME if is_same else schema.Padding.VALID, **_strides(layer)}
        if layer.depthwise:
            self._op("DEPTHWISE_CONV_2D", inputs, output, "DepthwiseConv2DOptions", depthMultiplier=1, **options)
        else:
            self._op("CONV_2D", inputs, output, "Conv2DOptions", **options)

    def _padded(self, source: int, padding: int) -> int:
        if not padding:
            return source
        amounts = np.array([[0, 0], [padding] * 2, [padding] * 2, [0, 0]])
        shape = (self.graph.tensors[source].shape + amounts.sum(1)).tolist()
        output = self._tensor(shape, schema.TensorType.INT8, self._quantization_of(source))
        self._op("PAD", [source, self._integers(amounts)], output, "PadOptions")
        return output

    def _quantization_for(self, layer: Layer) -> Any:
        low, high = self._ranges[layer]
        if layer.limits:
            low, high = layer.limits[0], high if layer.limits[1] == np.inf else layer.limits[1]
        low, high = min(low, 0.0), max(high, 1e-6)
        scale = (high - low) / 255
        return _quantization(np.array([scale]), round(-128 - low / scale))

    def _quantization_of(self, tensor: int) -> Any:
        return self.graph.tensors[tensor].quantization

    def _op(self, name: str, inputs: list[int], output: int, options: str | None, **fields: Any) -> None:
        if name not in self._codes:
            code, version = getattr(schema.BuiltinOperator, name), _VERSIONS.get(name, _USUAL_VERSION)
            self._codes[name] = len(self.model.operatorCodes)
            self.model.operatorCodes.append(
                _make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=version)
            )
        op = _make("Operator", opcodeIndex=self._codes[name], inputs=inputs, outputs=[output])
        if options:
            op.builtinOptionsType, op.builtinOptions = getattr(schema.BuiltinOptions, options), _make(options, **fields)
        self.graph.operators.append(op)

    def _integers(self, values: Any) -> int:
        return self._constant(np.array(values, np.int32), schema.TensorType.INT32, None)

    def _constant(self, values: np.ndarray, dtype: int, scale: Any) -> int:
        """Add a constant. Equal values share a buffer, as the RPN head's weights do among the levels."""
        content = values.tobytes()
        if content not in self._buffers:
            self._buffers[content] = len(self.model.buffers)
            self.model.buffers.append(_make("Buffer", data=np.frombuffer(content, np.uint8)))
        return self._tensor(values.shape, dtype, scale, self._buffers[content])

    def _tensor(self, shape: Sequence[int], dtype: int, scale: Any, buffer: int = 0) -> int:
        number = len(self.graph.tensors)
        tensor = _make("Tensor", name=f"t{number}", shape=list(shape), type=dtype, quantization=scale, buffer=buffer)
        self.graph.tensors.append(tensor)
        return number


def _quantization(scales: np.ndarray, zero_point: int, axis: int = 0) -> Any:
    zero_points = [zero_point] * len(scales)
    return _make("QuantizationParameters", scale=scales.tolist(), zeroPoint=zero_points, quantizedDimension=axis)


def _strides(layer: Layer) -> dict[str, int]:
    return {"strideH": layer.stride, "strideW": layer.stride}
