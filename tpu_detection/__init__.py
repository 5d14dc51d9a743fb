"""torchvision's detectors with static shapes, so that they compile once on a TPU."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tpu_detection.moved import MovedModules

if TYPE_CHECKING:
    from tpu_detection import ops
    from tpu_detection.config import load_config
    from tpu_detection.core.input_checks import to_host
    from tpu_detection.core.specs import InputSpec, OutputSpec
    from tpu_detection.core.structures import ImageBatch, Instances
    from tpu_detection.data.augmentation.transform import Transform
    from tpu_detection.data.loading.examples import Example
    from tpu_detection.data.options import ReadOptions
    from tpu_detection.errors import InputError
    from tpu_detection.inference.evaluate import evaluate
    from tpu_detection.inference.prediction import Prediction
    from tpu_detection.inference.predictor import Predictor, predict
    from tpu_detection.models.builders import (
        fasterrcnn_mobilenet_v3_large_320_fpn,
        fasterrcnn_mobilenet_v3_large_fpn,
        fasterrcnn_resnet50_fpn,
        fasterrcnn_resnet50_fpn_v2,
        fcos_resnet50_fpn,
        keypointrcnn_resnet50_fpn,
        maskrcnn_resnet50_fpn,
        maskrcnn_resnet50_fpn_v2,
        retinanet_resnet50_fpn,
        retinanet_resnet50_fpn_v2,
        ssd300_vgg16,
        ssdlite320_mobilenet_v3_large,
    )
    from tpu_detection.models.convert import from_torchvision, to_torchvision
    from tpu_detection.models.dense.fcos import FCOS
    from tpu_detection.models.dense.retinanet import RetinaNet
    from tpu_detection.models.detector import Detector
    from tpu_detection.models.detr.convert import from_transformers, to_transformers
    from tpu_detection.models.rcnn.model import FasterRCNN, KeypointRCNN, MaskRCNN
    from tpu_detection.models.ssd.model import SSD
    from tpu_detection.ops.patch import patch_torchvision
    from tpu_detection.runs.load import load
    from tpu_detection.runtime.audit import audit
    from tpu_detection.training.api import train
    from tpu_detection.training.callbacks import Callback, RunView, StepResult

__version__ = "0.1.0"
__all__ = [
    "FCOS",
    "SSD",
    "Callback",
    "Detector",
    "Example",
    "FasterRCNN",
    "ImageBatch",
    "InputError",
    "InputSpec",
    "Instances",
    "KeypointRCNN",
    "MaskRCNN",
    "OutputSpec",
    "Prediction",
    "Predictor",
    "ReadOptions",
    "RetinaNet",
    "RunView",
    "StepResult",
    "Transform",
    "audit",
    "evaluate",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_resnet50_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "fcos_resnet50_fpn",
    "from_torchvision",
    "from_transformers",
    "keypointrcnn_resnet50_fpn",
    "load",
    "load_config",
    "maskrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn_v2",
    "ops",
    "patch_torchvision",
    "predict",
    "retinanet_resnet50_fpn",
    "retinanet_resnet50_fpn_v2",
    "ssd300_vgg16",
    "ssdlite320_mobilenet_v3_large",
    "to_host",
    "to_torchvision",
    "to_transformers",
    "train",
]

# Names load on first use, since torch takes seconds to import and `--help` should not wait for it.
_HOMES = {
    "core.input_checks": ["to_host"],
    "core.specs": ["InputSpec", "OutputSpec"],
    "inference.predictor": ["Predictor", "predict"],
    "inference.prediction": ["Prediction"],
    "data.augmentation.transform": ["Transform"],
    "data.loading.examples": ["Example"],
    "data.options": ["ReadOptions"],
    "training.callbacks": ["Callback", "RunView", "StepResult"],
    "models.dense.fcos": ["FCOS"],
    "models.dense.retinanet": ["RetinaNet"],
    "models.detector": ["Detector"],
    "models.detr.convert": ["from_transformers", "to_transformers"],
    "models.ssd.model": ["SSD"],
    "config": ["load_config"],
    "inference.evaluate": ["evaluate"],
    "runs.load": ["load"],
    "training.api": ["train"],
    "ops.patch": ["patch_torchvision"],
    "errors": ["InputError"],
    "models.convert": ["from_torchvision", "to_torchvision"],
    "models.rcnn.model": ["FasterRCNN", "KeypointRCNN", "MaskRCNN"],
    "runtime.audit": ["audit"],
    "core.structures": ["ImageBatch", "Instances"],
}
sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(f"{__name__}.ops")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.models.builders"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
