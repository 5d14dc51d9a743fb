"""Choose each tensor's int8 range from the values that it takes on real images."""

from collections import defaultdict

import numpy as np
import torch

from tpu_detection.exports.litert.network import Layer, Network
from tpu_detection.exports.runner.stages import Quantized

_KEPT_INPUTS = 4
_TYPICAL = 0.9
"""The share of calls in which nothing is clipped. The rarest peaks are not worth a coarser scale for all else."""


class FloatStage:
    """This takes the place of an int8 stage in the runner, and records the values that pass."""

    def __init__(self, network: Network) -> None:
        self.network = network
        batch, channels, height, width = network.layers[0].shape
        self.shape: tuple[int, ...] = (batch, height, width, channels)
        self.samples: list[tuple[np.ndarray, list[Quantized]]] = []
        """The first few inputs, with their outputs."""
        self.extremes: dict[Layer, list[tuple[float, float]]] = defaultdict(list)

    def __call__(self, values: np.ndarray) -> list[Quantized]:
        results = self.network.run(torch.from_numpy(values).permute(0, 3, 1, 2))
        for layer, result in results.items():
            self.extremes[layer].append((result.amin().item(), result.amax().item()))
        outputs = [Quantized(results[layer].permute(0, 2, 3, 1).numpy()) for layer in self.network.outputs.values()]
        if len(self.samples) < _KEPT_INPUTS:
            self.samples.append((values, outputs))
        return outputs


def ranges(copies: list[FloatStage]) -> list[dict[Layer, tuple[float, float]]]:
    """Return each layer's range, pooled over one network's copies for all canvases, so a canvas may lack images."""
    found: list[dict[Layer, tuple[float, float]]] = [{} for _ in copies]
    for layers in zip(*(stage.network.layers for stage in copies), strict=True):
        lows, highs = np.array(
            [each for stage, layer in zip(copies, layers, strict=True) for each in stage.extremes[layer]]
        ).T
        # A clipped score or box is an error that no later layer averages out.
        share = 1.0 if layers[0] in copies[0].network.outputs.values() else _TYPICAL
        for own, layer in zip(found, layers, strict=True):
            own[layer] = float(np.quantile(lows, 1 - share)), float(np.quantile(highs, share))
    return found
