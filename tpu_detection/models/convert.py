"""Convert whole models from and to torchvision's."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from torchvision.models import segmentation
from torchvision.ops import MultiScaleRoIAlign

from tpu_detection.core.specs import InputSpec, OutputSpec
from tpu_detection.errors import InputError
from tpu_detection.models.common.drop_in import DropInDetector
from tpu_detection.models.common.reclass import with_class
from tpu_detection.models.common.stock_checks import require_stock, warn_of
from tpu_detection.models.detector import Detector
from tpu_detection.models.registry import FAMILIES
from tpu_detection.models.segmentation import FCN, LRASPP, DeepLabV3

_WHAT_TO_PASS = (
    "Pass a FasterRCNN, MaskRCNN, KeypointRCNN, RetinaNet, FCOS or SSD, and unwrap it first if it sits inside another "
    "module. One of transformers goes through tpu_detection.from_transformers. A model of your own "
    "subclasses tpu_detection.Detector: see docs/add-a-detector.md."
)
_SEGMENTERS = [(segmentation.FCN, FCN), (segmentation.DeepLabV3, DeepLabV3), (segmentation.LRASPP, LRASPP)]


def from_torchvision(model: nn.Module) -> Any:
    """A static copy of a torchvision detector, FCN, DeepLabV3 or LR-ASPP, with its weights, parts and settings."""
    _twins_of(model)
    return adopt(copy.deepcopy(model))


def to_torchvision(model: nn.Module) -> Any:
    """A copy of one of our models as torchvision's own class, with its weights, swapped heads and settings."""
    stock_class, our_class = _twins_of(model)
    for name in ("losses", "detect") if isinstance(model, DropInDetector) else ():
        if getattr(type(model), name) is not getattr(our_class, name):
            warnings.warn(f"torchvision's {stock_class.__name__} does not run your method `{name}`.", stacklevel=2)
    stock: nn.Module = with_class(copy.deepcopy(model), stock_class)
    if isinstance(model, DropInDetector):
        model.restore_parts(stock)
    for name, module in list(stock.named_modules()):
        if isinstance(module, MultiScaleRoIAlign):
            stock.set_submodule(name, with_class(module, MultiScaleRoIAlign))
    return stock


def adopt(model: nn.Module) -> Any:
    """`from_torchvision` without the copy: the result shares its layers with `model`."""
    our_class = _twins_of(model)[1]
    static: nn.Module = with_class(model, type(model) if isinstance(model, our_class) else our_class)
    if isinstance(static, DropInDetector):
        static.convert_parts()
        static.check_parts()
        warn_of(_lost_methods(model, static))
    return static


def as_detector(model: object) -> Detector:
    """The model itself if it is a `Detector`. Of torchvision's, a static twin that shares its layers."""
    detector = adopt(model) if isinstance(model, nn.Module) and not isinstance(model, Detector) else model
    if not isinstance(detector, Detector):
        raise InputError(f"model is a {type(model).__name__}. {_WHAT_TO_PASS}")
    for name, kind in ("inputs", InputSpec), ("outputs", OutputSpec):
        if not isinstance(getattr(detector, name, None), kind):
            raise InputError(f"{type(model).__name__}.{name} is missing. Set it to a tpu_detection.{kind.__name__}.")
    return detector


def _lost_methods(model: nn.Module, static: nn.Module) -> Iterator[str]:
    """What a subclass of torchvision's model overrides. Its twin has our class, and so lacks it."""
    for cls in (each for each in type(model).__mro__ if not isinstance(static, each)):
        for name, value in vars(cls).items():
            if callable(value) and not name.startswith("__") and hasattr(type(static), name):
                yield f"{cls.__name__}.{name}"


def _twins_of(model: nn.Module) -> tuple[type, type]:
    for stock_class, our_class in [*(pair for family in FAMILIES for pair in family.twins()), *_SEGMENTERS]:
        if isinstance(model, stock_class):
            require_stock("The model", model, stock_class, ("forward",))
            return stock_class, our_class
    raise InputError(f"A {type(model).__name__} cannot be converted. {_WHAT_TO_PASS}")
