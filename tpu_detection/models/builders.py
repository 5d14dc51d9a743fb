"""torchvision's twelve detection builders, returning static models."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torchvision.models import WeightsEnum, detection, get_model_weights

from tpu_detection.config.families.registry import MODELS
from tpu_detection.models.convert import adopt
from tpu_detection.models.detector import Detector
from tpu_detection.models.downloads import download, through_torch_hub, torch_hub_file

_BAD_ARGUMENTS = (TypeError, ValueError, AssertionError)
"""The errors that torchvision's builders raise for a wrong argument."""


def _static(stock: Callable[..., nn.Module]) -> Callable[..., Any]:
    def build(*args: Any, **kwargs: Any) -> Detector:
        construct = partial(stock, *args, **kwargs)
        if (weights := _weights_asked_for(stock, kwargs)) is None:
            return adopt(construct())
        way_out = (
            f"Try again, fetch that file on another machine and save it as {torch_hub_file(weights.url)}, or pass "
            "weights=None, weights_backbone=None to start from random weights."
        )
        request = partial(through_torch_hub, weights.url, construct)
        return adopt(download(weights.url, request, way_out, passed_on=_BAD_ARGUMENTS))

    build.__name__ = build.__qualname__ = stock.__name__
    build.__doc__ = f"`torchvision.models.detection.{stock.__name__}` with static shapes. It takes the same arguments."
    build.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
    return build


def _weights_asked_for(stock: Callable[..., nn.Module], arguments: Mapping[str, Any]) -> WeightsEnum | None:
    """Return the weights that the builder will download: the whole detector's, or else the backbone's."""
    detector_weights = get_model_weights(stock.__name__)
    if arguments.get("pretrained"):  # torchvision's older spelling.
        return detector_weights["COCO_V1"]
    if weights := detector_weights.verify(arguments.get("weights")):
        return weights
    default = inspect.signature(stock).parameters["weights_backbone"].default
    return get_model_weights(MODELS[stock.__name__].backbone).verify(arguments.get("weights_backbone", default))


fasterrcnn_resnet50_fpn = _static(detection.fasterrcnn_resnet50_fpn)
fasterrcnn_resnet50_fpn_v2 = _static(detection.fasterrcnn_resnet50_fpn_v2)
fasterrcnn_mobilenet_v3_large_fpn = _static(detection.fasterrcnn_mobilenet_v3_large_fpn)
fasterrcnn_mobilenet_v3_large_320_fpn = _static(detection.fasterrcnn_mobilenet_v3_large_320_fpn)
maskrcnn_resnet50_fpn = _static(detection.maskrcnn_resnet50_fpn)
maskrcnn_resnet50_fpn_v2 = _static(detection.maskrcnn_resnet50_fpn_v2)
keypointrcnn_resnet50_fpn = _static(detection.keypointrcnn_resnet50_fpn)
retinanet_resnet50_fpn = _static(detection.retinanet_resnet50_fpn)
retinanet_resnet50_fpn_v2 = _static(detection.retinanet_resnet50_fpn_v2)
fcos_resnet50_fpn = _static(detection.fcos_resnet50_fpn)
ssd300_vgg16 = _static(detection.ssd300_vgg16)
ssdlite320_mobilenet_v3_large = _static(detection.ssdlite320_mobilenet_v3_large)
