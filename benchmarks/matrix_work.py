"""Count the matmuls of a config's training step, by stage. It needs no TPU compiler.

    python benchmarks/matrix_work.py detr_resnet50 d_fine

Each argument is a config, or a model's name for its default layers. The figures are the cycles that a v5e would need at
its peak, so they are a floor under `tpu-detection compile`'s estimate. A loop's body counts once, and work on vectors,
such as matching and softmax, not at all.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from harness import command_line
from jaxlib.mlir.dialects import stablehlo

import tpu_detection
from tpu_detection.commands.compile import trace_step, with_layers_of_weights
from tpu_detection.config import parse_config, shipped_configs
from tpu_detection.config.families.registry import MODELS
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.offline.chips import CHIPS
from tpu_detection.runtime.offline.tracing import stage_in
from tpu_detection.testing.programs import kind, opened, operations

BATCH = 8


def multiplications(operation: Any) -> float:
    outputs, weights = math.prod(operation.results[0].type.shape), operation.operands[1].type.shape
    if kind(operation) == "dot":
        return outputs * weights[0]
    if kind(operation) == "dot_general":
        axes = stablehlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"]).rhs_contracting_dimensions
        return outputs * math.prod(weights[axis] for axis in axes)
    layout = stablehlo.ConvDimensionNumbers(operation.attributes["dimension_numbers"])
    channels = weights[layout.kernel_output_feature_dimension]
    # The gradient of a strided convolution spreads its input out with zeros, which need no work.
    spread = math.prod(operation.attributes["lhs_dilation"]) if "lhs_dilation" in operation.attributes else 1
    return outputs * math.prod(weights) / channels / spread


def report(name: str) -> str:
    is_model = name in MODELS and name not in shipped_configs()
    config = parse_config({"model": {"name": name}}, name) if is_model else tpu_detection.load_config(name)
    device = Device("tpu", "bf16", torch.device("xla"), 1)
    traced, (height, width) = trace_step(with_layers_of_weights(config), device, "train", BATCH)
    stages: defaultdict[str, float] = defaultdict(float)
    with opened(traced.bytecode) as module:
        for each in operations(module):
            if kind(each) in ("dot", "dot_general", "convolution"):
                stage = stage_in(str(each.location)) or "other"
                stages[stage] += 2 * multiplications(each) / CHIPS["v5e"].flops_per_cycle / BATCH / 1e6
    parts = ", ".join(f"{stage} {mcycles:.2f}" for stage, mcycles in sorted(stages.items(), key=lambda row: -row[1]))
    return f"{name} at {height}x{width}: {sum(stages.values()):.2f} Mcycles an image ({parts})"


def main(configs: tuple[str, ...]) -> None:
    for name in configs:
        print(report(name), flush=True)


if __name__ == "__main__":
    command_line(main)
