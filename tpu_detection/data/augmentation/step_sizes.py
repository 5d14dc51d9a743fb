"""The canvases of a model with one image size, which `augment.size_factors` varies from step to step."""

import math

from tpu_detection.config import Config
from tpu_detection.config.families.detr import DetrOptions
from tpu_detection.core.canvas import Size


def step_canvases(config: Config) -> list[Size]:
    """Return the canvas of each factor. None is so small that it has fewer cells than the model has queries."""
    inputs, options = config.model.inputs, config.model.options
    if not isinstance(options, DetrOptions):
        return []
    own, step, strides = (inputs.min_sizes[-1], inputs.max_size), inputs.multiple, options.strides()

    def canvas(factor: float) -> Size:
        height, width = (max(round(side * factor / step), 1) * step for side in own)
        cells = sum((height // stride) * (width // stride) for stride in strides) or math.inf
        return (height, width) if cells >= options.queries() or factor >= 1 else canvas(factor + step / max(own))

    return [canvas(factor) for factor in config.augment.size_factors]
