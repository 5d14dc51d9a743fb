"""Convert whole models from and to torchvision's."""

import copy
from typing import Any

from torch import nn
from torchvision.ops import MultiScaleRoIAlign

from tpu_detection.core.specs import InputSpec, OutputSpec
from tpu_detection.errors import InputError
from tpu_detection.models.common.drop_in import DropInDetector
from tpu_detection.models.common.reclass import with_class
from tpu_detection.models.common.stock_checks import own_methods, require_stock
from tpu_detection.models.detector import Detector
from tpu_detection.models.families import STATIC_CLASSES

_WHAT_TO_PASS = (
    "Pass a FasterRCNN, MaskRCNN, KeypointRCNN, RetinaNet, FCOS or SSD, and unwrap it first if it sits inside another "
    "module. Convert a transformers model with tpu_detection.from_transformers. A model of your own "
    "subclasses tpu_detection.Detector: see docs/add-a-detector.md."
)
_FOR_THE_TRAINER = ("rate_scale", "backbone_parameters")
_FOR_TRAINING = ("losses", "set_losses")


def from_torchvision(model: nn.Module) -> Any:
    """Return a static copy of a torchvision detector, FCN, DeepLabV3 or LR-ASPP, with its weights and settings."""
    _stock_and_static_class(model)
    return adopt(copy.deepcopy(model))


def to_torchvision(model: nn.Module) -> Any:
    """Return a copy of our model as torchvision's own class, with its weights, swapped heads and settings."""
    stock_class, our_class = _stock_and_static_class(model)
    if isinstance(model, DropInDetector):
        require_faithful_copy(model, our_class, f"torchvision's {stock_class.__name__}")
    stock: nn.Module = with_class(copy.deepcopy(model), stock_class)
    if isinstance(model, DropInDetector):
        model.restore_parts(stock)
    for name, module in list(stock.named_modules()):
        if isinstance(module, MultiScaleRoIAlign):
            stock.set_submodule(name, with_class(module, MultiScaleRoIAlign))
    return stock


def adopt(model: nn.Module) -> Any:
    """Convert as `from_torchvision` does, but without copying: the result shares its layers with `model`."""
    our_class = _stock_and_static_class(model)[1]
    static: nn.Module = with_class(model, type(model) if isinstance(model, our_class) else our_class)
    if isinstance(static, DropInDetector):
        static.convert_parts()
        static.check_parts()
        if lost := own_methods(model, type(static)):
            raise InputError(
                f"The static model would lack your {' and '.join(lost)}. Subclass tpu_detection.{our_class.__name__} "
                "in place of torchvision's class."
            )
    return static


def as_detector(model: object) -> Detector:
    """Return a `Detector` as it is, or the static form of a torchvision model, which shares its layers."""
    detector = adopt(model) if isinstance(model, nn.Module) and not isinstance(model, Detector) else model
    if not isinstance(detector, Detector):
        raise InputError(f"model is a {type(model).__name__}. {_WHAT_TO_PASS}")
    for name, kind in ("inputs", InputSpec), ("outputs", OutputSpec):
        if not isinstance(getattr(detector, name, None), kind):
            raise InputError(f"{type(model).__name__}.{name} is missing. Set it to a tpu_detection.{kind.__name__}.")
    return detector


def require_faithful_copy(model: Detector, our_class: type, stock: str) -> None:
    """Refuse a model whose results would change if it became the library's class that `stock` names."""
    assigned = [f"model.{name}" for name in vars(model) if callable(getattr(our_class, name, None))]
    for method in [*own_methods(model, our_class), *assigned]:
        name = method.rpartition(".")[2]
        if name in _FOR_TRAINING and model.training:
            raise InputError(f"{stock} would not train with your {method}. To detect with it, call model.eval() first.")
        if name not in (*_FOR_TRAINING, *_FOR_THE_TRAINER):
            raise InputError(
                f"{stock} would not run your {method}. To go without it, load the state dict into a model of our own "
                "class, and convert that."
            )
    if tile := model.trained_tile:
        raise InputError(
            f"The model was trained on tiles of {tile} pixels, and {stock} would shrink a larger image whole. Use "
            "tpu_detection.predict, or another --format. To cut the tiles yourself, load the model in Python, set "
            "model.trained_tile = None, and convert it."
        )


def _stock_and_static_class(model: nn.Module) -> tuple[type, type]:
    for stock_class, our_class in STATIC_CLASSES.items():
        if isinstance(model, stock_class):
            require_stock("The model", model, stock_class, ("forward",))
            return stock_class, our_class
    raise InputError(f"A {type(model).__name__} cannot be converted. {_WHAT_TO_PASS}")
