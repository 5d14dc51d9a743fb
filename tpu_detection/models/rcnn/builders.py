"""torchvision's seven R-CNN builders, returning static models."""

import inspect
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision.models import detection

from tpu_detection.errors import InputError
from tpu_detection.models.convert import adopt
from tpu_detection.models.rcnn.model import GeneralizedRCNN


def _static(stock: Callable[..., nn.Module]) -> Callable[..., GeneralizedRCNN]:
    def build(*args: Any, **kwargs: Any) -> GeneralizedRCNN:
        try:
            return adopt(stock(*args, **kwargs))
        except Exception as error:
            if url := _failed_download(error):
                raise InputError(_download_advice(stock.__name__, url, error)) from error
            raise

    build.__name__ = build.__qualname__ = stock.__name__
    build.__doc__ = f"`torchvision.models.detection.{stock.__name__}` with static shapes. It takes the same arguments."
    build.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
    return build


def _failed_download(error: Exception) -> str | None:
    """The URL that torch.hub was fetching or opening when `error` arose, if it was."""
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code.co_name == "load_state_dict_from_url":
            return trace.tb_frame.f_locals.get("url")
        trace = trace.tb_next
    return None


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
