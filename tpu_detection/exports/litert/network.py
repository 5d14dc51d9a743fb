"""A stage as a list of layers, each of which is one LiteRT op. It runs in PyTorch too, for calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Kind = Literal["input", "conv", "add", "mul", "max_pool", "double", "mean", "split_channels"]


@dataclass(eq=False)
class Layer:
    """A layer is one op, and also stands for its own output, whose `shape` is [1, C, H, W]."""

    kind: Kind
    inputs: Sequence["Layer"] = ()
    weight: Tensor | None = None
    bias: Tensor | None = None
    window: int = 1
    """A pool's side, or the parts that `split_channels` lays side by side."""
    stride: int = 1
    padding: int = 0
    depthwise: bool = False
    limits: tuple[float, float] | None = None
    """An activation: the output is clamped to these."""
    shape: torch.Size = field(default_factory=torch.Size)

    def __post_init__(self) -> None:
        if self.inputs:
            self.shape = self.compute(*(torch.empty(each.shape, device="meta") for each in self.inputs)).shape

    def compute(self, first: Tensor, second: Tensor | None = None) -> Tensor:
        match self.kind:
            case "conv":
                assert self.weight is not None and self.bias is not None
                groups = first.shape[1] if self.depthwise else 1
                result = F.conv2d(
                    first, self.weight.to(first), self.bias.to(first), self.stride, self.padding, 1, groups
                )
            case "add" | "mul":
                result = getattr(first, self.kind)(second)
            case "max_pool":
                result = F.max_pool2d(F.pad(first, [self.padding] * 4), self.window, self.stride)
            case "double":
                result = F.interpolate(first, scale_factor=2.0)
            case "mean":
                result = first.mean((2, 3), keepdim=True)
            case _:
                result = first.unflatten(1, (self.window, -1)).permute(0, 2, 3, 4, 1).flatten(3)
        return result.clamp(*self.limits) if self.limits else result


class Network:
    def __init__(self, outputs: dict[str, Layer]) -> None:
        self.outputs = outputs
        self.layers: list[Layer] = []
        """The layers, each after its inputs, so the network's input is first."""
        for layer in outputs.values():
            self._visit(layer)

    def run(self, values: Tensor) -> dict[Layer, Tensor]:
        results = {self.layers[0]: values}
        for layer in self.layers[1:]:
            results[layer] = layer.compute(*(results[each] for each in layer.inputs))
        return results

    def _visit(self, layer: Layer) -> None:
        if layer not in self.layers:
            for each in layer.inputs:
                self._visit(each)
            self.layers.append(layer)
