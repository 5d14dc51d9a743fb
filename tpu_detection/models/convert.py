"""Convert whole models from and to torchvision's."""

import copy
from typing import Any

from torch import nn
from torchvision.models import detection, segmentation
from torchvision.models.detection import generalized_rcnn
from torchvision.ops import MultiScaleRoIAlign

from tpu_detection.errors import InputError
from tpu_detection.models.rcnn.model import FasterRCNN, GeneralizedRCNN, KeypointRCNN, MaskRCNN
from tpu_detection.models.rcnn.part_checks import check_parts, require_stock
from tpu_detection.models.rcnn.part_conversion import make_stock, with_class
from tpu_detection.models.segmentation import FCN, LRASPP, DeepLabV3

# torchvision's class and ours, the most specific first.
_TWINS: list[tuple[type[nn.Module], type[nn.Module]]] = [
    (detection.MaskRCNN, MaskRCNN),
    (detection.KeypointRCNN, KeypointRCNN),
    (detection.FasterRCNN, FasterRCNN),
    (generalized_rcnn.GeneralizedRCNN, GeneralizedRCNN),
    (segmentation.FCN, FCN),
    (segmentation.DeepLabV3, DeepLabV3),
    (segmentation.LRASPP, LRASPP),
]


def from_torchvision(model: nn.Module) -> Any:
    """A static copy of a torchvision R-CNN, FCN, DeepLabV3 or LR-ASPP, with its weights, swapped heads and settings."""
    _twins_of(model)
    return adopt(copy.deepcopy(model))


def to_torchvision(model: nn.Module) -> Any:
    """A copy of one of our models as torchvision's own class, with its weights, swapped heads and settings."""
    stock_class, _ = _twins_of(model)
    stock = with_class(copy.deepcopy(model), stock_class)
    if isinstance(model, GeneralizedRCNN):
        stock.rpn = make_stock("rpn", stock.get_submodule("rpn"))
        stock.roi_heads = make_stock("roi_heads", stock.get_submodule("roi_heads"))
    for name, module in list(stock.named_modules()):
        if isinstance(module, MultiScaleRoIAlign):
            stock.set_submodule(name, with_class(module, MultiScaleRoIAlign))
    return stock


def adopt(model: nn.Module) -> Any:
    """`from_torchvision` without the copy: the result shares its layers with `model`."""
    static = with_class(model, _twins_of(model)[1])
    if isinstance(static, GeneralizedRCNN):
        # Assigning them is what converts them.
        static.rpn, static.roi_heads = static.rpn, static.roi_heads
        check_parts(static)
    return static


def _twins_of(model: nn.Module) -> tuple[type[nn.Module], type[nn.Module]]:
    for stock_class, our_class in _TWINS:
        if isinstance(model, stock_class):
            require_stock("The model", model, stock_class, ("forward",))
            return stock_class, our_class
    raise InputError(
        f"A {type(model).__name__} cannot be converted. Pass a FasterRCNN, MaskRCNN, KeypointRCNN, FCN, DeepLabV3 "
        "or LRASPP, and unwrap it first if it sits inside another module."
    )
