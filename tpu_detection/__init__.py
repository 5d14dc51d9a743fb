"""torchvision's R-CNN detectors with static shapes, so that they compile once on a TPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_detection import ops
    from tpu_detection.config import load_config
    from tpu_detection.core.structures import ImageBatch, Instances
    from tpu_detection.errors import InputError
    from tpu_detection.inference.evaluate import evaluate
    from tpu_detection.models.convert import from_torchvision, to_torchvision
    from tpu_detection.models.rcnn.builders import (
        fasterrcnn_mobilenet_v3_large_320_fpn,
        fasterrcnn_mobilenet_v3_large_fpn,
        fasterrcnn_resnet50_fpn,
        fasterrcnn_resnet50_fpn_v2,
        keypointrcnn_resnet50_fpn,
        maskrcnn_resnet50_fpn,
        maskrcnn_resnet50_fpn_v2,
    )
    from tpu_detection.models.rcnn.model import FasterRCNN, KeypointRCNN, MaskRCNN
    from tpu_detection.ops.patch import patch_torchvision
    from tpu_detection.runs.load import load
    from tpu_detection.runtime.audit import audit
    from tpu_detection.training.api import train

__version__ = "0.1.0"
__all__ = [
    "FasterRCNN",
    "ImageBatch",
    "InputError",
    "Instances",
    "KeypointRCNN",
    "MaskRCNN",
    "audit",
    "evaluate",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_resnet50_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "from_torchvision",
    "keypointrcnn_resnet50_fpn",
    "load",
    "load_config",
    "maskrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn_v2",
    "ops",
    "patch_torchvision",
    "to_torchvision",
    "train",
]

# Names load on first use, since torch takes seconds to import and `--help` should not wait for it.
_HOMES = {
    "config": ["load_config"],
    "inference.evaluate": ["evaluate"],
    "runs.load": ["load"],
    "training.api": ["train"],
    "ops.patch": ["patch_torchvision"],
    "errors": ["InputError"],
    "models.rcnn.builders": [name for name in __all__ if "rcnn_" in name],
    "models.convert": ["from_torchvision", "to_torchvision"],
    "models.rcnn.model": ["FasterRCNN", "KeypointRCNN", "MaskRCNN"],
    "runtime.audit": ["audit"],
    "core.structures": ["ImageBatch", "Instances"],
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(f"{__name__}.ops")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
