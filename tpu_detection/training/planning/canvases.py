"""Choose a new run's canvases from its images: as many as the run's length pays for."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_detection.config import Config
from tpu_detection.core.canvas import Size, canvases_holding, round_up, smallest_canvas
from tpu_detection.core.canvas_search import best_canvases
from tpu_detection.core.records import Record
from tpu_detection.core.tiling import tile_size
from tpu_detection.data.training_data import TrainingData
from tpu_detection.runtime.device import Device
from tpu_detection.training.planning.corrections import total_steps
from tpu_detection.training.planning.own_model import is_custom
from tpu_detection.training.planning.settings import CANVASES, Settings

MOST_CANVASES = 6
"""This also holds where nothing compiles, since a run's config.yaml and its model may move to a TPU."""
_STEPS_PER_COMPILE = {"tpu": 1000, "xla": 50}
"""A rough estimate of the training steps that take as long as compiling one, on each device that compiles."""
_MOST_EXTRA_STEPS = 0.03
"""The share by which the canvases' last batches may lengthen an epoch. One extra step is always allowed."""


def choose_canvases(settings: Settings, data: TrainingData, device: Device) -> Mapping[str, Any]:
    if not settings.is_open(CANVASES):
        return {}
    config = settings.sections("model", "data", "augment", "train")
    inputs = config.model.inputs
    train, val = (_sizes_to_hold(each.records, config, data) for each in (data.train, data.val))

    def best(count: int) -> list[Size]:
        return best_canvases(train.elements(), count, inputs.multiple, val)

    if data.tile:
        return {CANVASES: best(1)}
    # A run's config.yaml gives the same canvases on every device, also if an earlier release wrote it.
    if previous := [tuple(each) for each in settings.previous.get(CANVASES) or ()]:
        are_defaults = set(previous) <= set(inputs.default_canvases())
        stay = are_defaults and all(canvases_holding(size, previous) for size in train + val)
        return {CANVASES: previous if stay else best(len(previous))}

    batch = config.train.batch_size
    least_steps = math.ceil(train.total() / batch)
    share = compile_share(settings, data, device)

    def cost(canvases: list[Size]) -> float:
        """Estimate the run's time as the pixels of an epoch's steps, raised by the share that compiling adds."""
        groups: Counter[Size] = Counter()
        for size, images in train.items():
            groups[smallest_canvas([size], canvases)] += images
        steps = {canvas: math.ceil(images / batch) for canvas, images in groups.items()}
        if sum(steps.values()) > least_steps + max(_MOST_EXTRA_STEPS * least_steps, 1):
            return math.inf
        return sum(math.prod(each) * count for each, count in steps.items()) * (1 + share * len(canvases))

    return {CANVASES: min(map(best, range(1, MOST_CANVASES + 1)), key=cost)}


def compile_share(settings: Settings, data: TrainingData, device: Device) -> float:
    """Estimate the share by which compiling for one more canvas lengthens the run."""
    return _STEPS_PER_COMPILE.get(device.name, 0) * len(data.object_counts) / total_steps(settings, data)


def _sizes_to_hold(records: Sequence[Record], config: Config, data: TrainingData) -> Counter[Size]:
    """Count the images by the least canvas that each needs."""
    inputs, sizes = config.model.inputs, Counter[Size]()
    is_loose = not data.tile and _needs_default_canvases(config, data)
    for original, images in Counter((each.height, each.width) for each in records).items():
        height, width = inputs.resized(tile_size(original, data.tile), max(inputs.min_sizes))
        tight = round_up(height, inputs.multiple), round_up(width, inputs.multiple)
        sizes[inputs.canvas(tight) if is_loose else tight] += images
    return sizes


def _needs_default_canvases(config: Config, data: TrainingData) -> bool:
    """True if a tight canvas would shrink augmented images, or change what the model's boxes refer to."""
    augment, model = config.augment, config.model
    reshapes = augment.iou_crop or augment.large_scale_jitter or data.transforms or data.datasets
    # A passed model does not say whether it needs its square, as a DETR may.
    is_square = model.options.has_one_size() or (is_custom(model.name) and len(model.inputs.default_canvases()) == 1)
    return bool(reshapes or is_square)
