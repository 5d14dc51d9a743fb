"""Choose the size that images are resized to, and the anchors for the objects at that size."""

import math

import numpy as np

from tpu_detection.config import ModelConfig
from tpu_detection.config.families.rcnn import RcnnOptions
from tpu_detection.config.families.registry import MODELS
from tpu_detection.core.canvas import round_up
from tpu_detection.core.scale import resize_factor
from tpu_detection.core.tiling import tile_size
from tpu_detection.data.training_data import TrainingData
from tpu_detection.runtime.device import Device
from tpu_detection.training.planning.own_model import is_custom
from tpu_detection.training.planning.settings import ANCHOR_SIZES, ASPECT_RATIOS, MAX_SIZE, MIN_SIZE, Settings, Values

_SMALLEST_ANCHOR, _MOST_ASPECT = 32, 2
"""The limits of torchvision's anchors."""
_MILD_ROTATION = 15
"""More degrees than these change the shapes of the boxes too much."""
_LEAST_ANCHOR = 8
"""Smaller anchors would leave gaps on the finest feature map, whose cells are 4 pixels apart."""
_ANCHORS_REACH = math.sqrt(0.7)
"""An object that is smaller than its anchor by this factor has the RPN's least IoU for a positive."""


def is_resizable(name: str) -> bool:
    return "min_size" in MODELS[name].options.model_fields and not is_custom(name)


def choose_min_size(settings: Settings, data: TrainingData, device: Device) -> Values:
    model = settings.sections("model").model
    if not (settings.is_open(MIN_SIZE) and is_resizable(model.name)):
        return {}
    if model.options.has_one_size():
        return {MIN_SIZE: round_up(data.tile, model.inputs.multiple)} if data.tile else {}
    sides, largest = (800,) if device.is_accelerator else (256, 384, 512), model.type.inputs.min_sizes[-1]
    return {MIN_SIZE: data.tile or _short_side(data, [min(side, largest) for side in sides])}


def _short_side(data: TrainingData, candidates: list[int]) -> int:
    """Return the first candidate at which the anchors reach small objects, without enlarging the typical image."""
    wanted = _SMALLEST_ANCHOR / data.object_sizes.small
    stored = float(np.median([min(record.height, record.width) for record in data.examples]))
    side = next((size for size in candidates if size >= _ANCHORS_REACH * wanted), candidates[-1])
    return min(side, round_up(math.ceil(max(stored, wanted, 128)), 32))


def choose_max_size(settings: Settings, data: TrainingData, device: Device) -> Values:
    model = settings.sections("model").model
    if model.options.has_one_size() or not is_resizable(model.name):
        return {}
    short = max(model.inputs.min_sizes)
    aspect = float(np.median([max(r.height, r.width) / min(r.height, r.width) for r in data.examples]))
    return {MAX_SIZE: short if data.tile else round_up(round(short * min(aspect, 5 / 3)), 32)}


def choose_anchors(settings: Settings, data: TrainingData, device: Device) -> Values:
    """Give a new RPN other anchors, where the usual ones do not reach the objects. Otherwise they do as well."""
    config = settings.sections("model", "augment")
    if not (isinstance(config.model.options, RcnnOptions) and config.model.has_new_heads):
        return {}
    low, middle, high = data.object_sizes.aspect_ratios
    are_unusual = not (1 / _MOST_ASPECT <= middle <= _MOST_ASPECT or config.augment.rotation > _MILD_ROTATION)
    ratios = {ASPECT_RATIOS: sorted({float(f"{each:.2g}") for each in (low, middle, high)})} if are_unusual else {}
    return {**ratios, **_anchor_sizes(config.model, data)}


def _anchor_sizes(model: ModelConfig, data: TrainingData) -> Values:
    """Add a smaller anchor on each feature map if small objects need one. The maps share a head, so all get two."""
    sizes = [tile_size((record.height, record.width), data.tile) for record in data.train.records]
    resized = {size: min(size) * resize_factor(size, model.inputs) for size in set(sizes)}
    small = data.object_sizes.small * float(np.median([resized[size] for size in sizes]))
    if small >= _ANCHORS_REACH * _SMALLEST_ANCHOR:
        return {}
    usual = [_SMALLEST_ANCHOR << level for level in range((model.stages or 4) + 1)]
    smaller = [max(round(small), _LEAST_ANCHOR), *(round(each / math.sqrt(2)) for each in usual[1:])]
    return {ANCHOR_SIZES: [list(pair) for pair in zip(smaller, usual, strict=True)]}
