"""torchvision's twelve detection builders, returning static models."""

import inspect
from collections.abc import Callable, Mapping
from http.client import HTTPException
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import nn
from torchvision.models import WeightsEnum, detection, get_model_weights

from tpu_detection.errors import InputError
from tpu_detection.models.convert import adopt
from tpu_detection.models.detector import Detector
from tpu_detection.models.registry import MODELS


def _static(stock: Callable[..., nn.Module]) -> Callable[..., Any]:
    def build(*args: Any, **kwargs: Any) -> Detector:
        try:
            model = stock(*args, **kwargs)
        except (OSError, HTTPException, RuntimeError, EOFError, UnpicklingError) as error:
            if (weights := _weights_asked_for(stock, kwargs)) is None:
                raise
            raise InputError(_download_advice(stock.__name__, weights.url, error)) from error
        return adopt(model)

    build.__name__ = build.__qualname__ = stock.__name__
    build.__doc__ = f"`torchvision.models.detection.{stock.__name__}` with static shapes. It takes the same arguments."
    build.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
    return build


def _weights_asked_for(stock: Callable[..., nn.Module], arguments: Mapping[str, Any]) -> WeightsEnum | None:
    """What the builder downloads for these arguments: the whole detector's weights, or else the backbone's."""
    detector_weights = get_model_weights(stock.__name__)
    if arguments.get("pretrained"):  # torchvision's older spelling.
        return detector_weights["COCO_V1"]
    if weights := detector_weights.verify(arguments.get("weights")):
        return weights
    default = inspect.signature(stock).parameters["weights_backbone"].default
    return get_model_weights(MODELS[stock.__name__].backbone).verify(arguments.get("weights_backbone", default))


def _download_advice(builder: str, url: str, error: Exception) -> str:
    cached = Path(torch.hub.get_dir()) / "checkpoints" / url.rsplit("/", 1)[-1]
    if cached.exists() and not isinstance(error, OSError | HTTPException):
        return f"{builder} cannot read the cached weights {cached} ({error}). Delete that file to download it again."
    return (
        f"{builder} could not download {url} ({error}). Fetch that file on another machine and save it as {cached}, "
        "or pass weights=None, weights_backbone=None to start from random weights."
    )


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
