"""Faster forms of a model's layers on a CPU or GPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpu_detection.backend import runs_eagerly
from tpu_detection.models.common.stock_checks import is_untouched
from tpu_detection.ops.replacing import Replacing

_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "tpu_detection")


def eager_rewrites(model: nn.Module, device: torch.device) -> AbstractContextManager[object]:
    """Keep feature maps in channels-last order, which saves each convolution two changes of layout.

    A user's own layer or hook may rely on the usual order, so a model that has any runs as it is written.
    """
    if runs_eagerly(device) and is_untouched(model) and all(map(_is_from_a_library, model.modules())):
        return Replacing({F.conv2d: _convolve})
    return nullcontext()


def _is_from_a_library(layer: nn.Module) -> bool:
    return type(layer).__module__.partition(".")[0] in _LIBRARIES


def _convolve(input: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return F.conv2d(input.contiguous(memory_format=torch.channels_last), *arguments, **options)
