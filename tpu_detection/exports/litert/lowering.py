"""Rewrite torchvision's modules as layers, with norms and activations folded into the convolutions."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torchvision.ops import FrozenBatchNorm2d

from tpu_detection.errors import InputError
from tpu_detection.exports.litert.network import Layer

RELU = (0.0, math.inf)


def lower(module: nn.Module, source: Layer) -> Any:
    """Return the layers that compute `module(source)`, in whatever structure the module returns."""
    wrapped = nn.Sequential(module)
    return _Lowering(fx.GraphModule(wrapped, _Tracer().trace(wrapped))).run(source)


def convolution(source: Layer, weight: Tensor, bias: Tensor | None, **settings: Any) -> Layer:
    bias = torch.zeros(len(weight)) if bias is None else bias
    return Layer("conv", [source], weight.detach(), bias.detach(), **settings)


def doubling_convolution(source: Layer, layer: nn.ConvTranspose2d) -> Layer:
    """Rewrite a transposed convolution of stride 2 as a plain one, whose channels are each cell's 2x2 outputs."""
    padding = int(layer.padding[0])
    # Cell i + d reaches output 2i + corner through the tap corner + padding - 2d.
    taps = torch.arange(2)[:, None] + padding - 2 * torch.arange(-padding, padding + 1)
    padded = F.pad(layer.weight, [1] * 4)
    weight = padded[:, :, taps + 1][..., taps + 1].permute(2, 4, 1, 0, 3, 5).flatten(0, 2)
    return convolution(source, weight, None if layer.bias is None else layer.bias.repeat(4), padding=padding)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, FrozenBatchNorm2d) or super().is_leaf_module(module, name)


class _Lowering(fx.Interpreter):
    def call_module(self, target: Any, args: Any, kwargs: Any) -> Layer:
        module: Any = self.fetch_attr(target)
        (source,) = args
        if isinstance(module, nn.Conv2d) and module.groups in (1, module.in_channels) and module.dilation == (1, 1):
            settings = {"stride": module.stride[0], "padding": module.padding[0], "depthwise": module.groups > 1}
            return convolution(source, module.weight, module.bias, **settings)
        if isinstance(module, nn.Linear):  # On a whole RoI, or on a row of RoIs after another such layer.
            side = math.isqrt(module.in_features // source.shape[1])
            return convolution(source, module.weight.view(module.out_features, -1, side, side), module.bias)
        if isinstance(module, nn.BatchNorm2d | FrozenBatchNorm2d):
            return _normalized(source, module)
        if isinstance(module, nn.ReLU) and source.kind in ("conv", "add"):
            return replace(source, limits=RELU)
        if isinstance(module, nn.Hardsigmoid):
            return _hard_sigmoid(source)
        if isinstance(module, nn.Hardswish):
            return Layer("mul", [source, _hard_sigmoid(source)])
        # Padding with zeros is right only after a ReLU.
        if isinstance(module, nn.MaxPool2d) and source.limits == RELU:
            return _max_pool(source, module.kernel_size, module.stride, module.padding)
        if isinstance(module, nn.AdaptiveAvgPool2d) and module.output_size == 1:
            return Layer("mean", [source])
        if isinstance(module, nn.Flatten):
            return source
        raise _unsupported(module)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in (operator.add, operator.mul):
            # LiteRT broadcasts the second operand.
            return Layer(target.__name__, sorted(args, key=lambda each: -each.shape.numel()))
        if target is F.interpolate and kwargs["size"] in (args[0].shape[2:], tuple(2 * s for s in args[0].shape[2:])):
            return args[0] if kwargs["size"] == args[0].shape[2:] else Layer("double", args)
        if target is F.max_pool2d and kwargs["padding"] == 0:
            return _max_pool(args[0], args[1], kwargs["stride"], 0)
        if target in (getattr, operator.getitem):
            return target(*args)
        raise _unsupported(target)


def _max_pool(source: Layer, window: Any, stride: Any, padding: Any) -> Layer:
    return Layer("max_pool", [source], window=window, stride=stride, padding=padding)


def _normalized(source: Layer, norm: Any) -> Layer:
    if source.weight is None or source.limits:
        raise _unsupported(norm)
    scale = (norm.weight * (norm.running_var + norm.eps).rsqrt()).detach()
    bias = (source.bias - norm.running_mean) * scale + norm.bias.detach()
    return replace(source, weight=source.weight * scale.view(-1, 1, 1, 1), bias=bias)


def _hard_sigmoid(source: Layer) -> Layer:
    """Build a hard sigmoid, which the Edge TPU lacks, from a convolution. int8's saturation does the clamping."""
    channels = source.shape[1]
    weight, bias = torch.full((channels, 1, 1, 1), 1 / 6), torch.full((channels,), 0.5)
    return convolution(source, weight, bias, depthwise=True, limits=(0.0, 1.0))


def _unsupported(part: Any) -> InputError:
    return InputError(f"The model holds {part}, which has no int8 form here. Export it as onnx instead.")
