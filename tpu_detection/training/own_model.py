"""A model that the user passes to `train`, and the config that describes it."""

import copy
import logging
from typing import Any

from torch import nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.models import custom
from tpu_detection.models.common.drop_in import DropInDetector
from tpu_detection.models.common.stock_checks import skipped_code, warn_of
from tpu_detection.models.convert import as_detector
from tpu_detection.models.detector import Detector
from tpu_detection.training.resuming import digest

logger = logging.getLogger(__name__)


def working_copy(model: nn.Module) -> Detector:
    """The trainer moves and changes a copy, so that a failed run leaves the user's model as it was."""
    as_detector(model)
    detector = as_detector(copy.deepcopy(model)).cpu()
    if not any(each.requires_grad for each in detector.parameters()):
        raise InputError("The model has no weight to train. Call requires_grad_(True) on some of them.")
    if detector.outputs.masks and detector.outputs.num_keypoints is not None:
        raise InputError("The model has a mask head and a keypoint head, but a run trains one task. Remove one.")
    if isinstance(detector, DropInDetector):  # The loader resizes.
        warn_of(skipped_code("transform", detector.transform, GeneralizedRCNNTransform, ["resize"]))
    return detector


def check_fit(model: Detector, data: TrainingData) -> None:
    outputs, needed = model.outputs, len(data.train.classes) + 1
    if outputs.num_classes not in (None, needed):
        raise InputError(
            f"The model has num_classes={outputs.num_classes}, but the data needs {needed}: its {needed - 1} classes "
            f"and the background. Build the model, or its predictors, with num_classes={needed}. If it is saved, or on "
            "the Hub, pass that place as `weights` instead, which fits it to the data's classes."
        )
    named = dict(zip(model.class_names[1:], data.train.classes, strict=False))
    if moved := [name for name, other in named.items() if name != other and name in data.train.classes]:
        logger.warning(
            "The model's output for %r will be trained as %r: the data has its classes in another order. To match "
            "them by name, give the saved model as `weights`, not as `model`.",
            *(moved[0], named[moved[0]]),
        )
    if data.keypoints and outputs.num_keypoints not in (0, count := len(data.keypoints.names)):
        raise InputError(
            f"The model has {outputs.num_keypoints} keypoints and the data has {count}. Build it for {count}."
        )


def describe_model(model: Detector) -> dict[str, Any]:
    """Its `model` section."""
    inputs, outputs = model.inputs, model.outputs
    options = {
        "task": outputs.task,
        "min_size": inputs.min_size,
        "max_size": inputs.max_size,
        "fixed_size": inputs.fixed_size,
        "multiple": inputs.multiple,
        "image_mean": inputs.mean,
        "image_std": inputs.std,
        "layers": digest(
            {name: list(each.shape) for name, each in model.state_dict().items()},
            [name for name, each in model.named_parameters() if each.requires_grad],
        )[:16],
    }
    return {"name": custom.NAME, "in_channels": inputs.channels, "num_classes": outputs.num_classes, "options": options}
