"""A model that the user passes to `train`, and the config that describes it."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from tpu_detection.config.families import custom
from tpu_detection.core.class_names import matching_labels
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.models.convert import as_detector
from tpu_detection.models.detector import BACKGROUND, Detector
from tpu_detection.models.transfer import transfer
from tpu_detection.training.planning.settings import digest
from tpu_detection.wording import counted


def working_copy(model: nn.Module) -> Detector:
    """Check the model and return a copy to train, so that a failed run leaves the user's model as it was."""
    as_detector(model)
    detector = as_detector(copy.deepcopy(model)).cpu()
    if not any(each.requires_grad for each in detector.parameters()):
        raise InputError("The model has no weight to train. Call requires_grad_(True) on some of them.")
    if detector.outputs.masks and detector.outputs.num_keypoints is not None:
        raise InputError("The model has a mask head and a keypoint head, but a run trains one task. Remove one.")
    detector.check_for_trainer()
    return detector


def check_fit(model: Detector, data: TrainingData) -> None:
    """Refuse a model that cannot learn this data, and give it the data's order of classes."""
    outputs, needed = model.outputs, len(data.train.classes) + 1
    if outputs.num_classes not in (None, needed):
        classes = counted(needed - 1, "class", "classes")
        raise InputError(
            f"The model has num_classes={outputs.num_classes}, but the data needs {needed}: its {classes} "
            f"and the background. Build the model, or its predictors, with num_classes={needed}. If it is saved, or on "
            "the Hub, pass that place as `weights` instead, which fits it to the data's classes."
        )
    if data.keypoints and outputs.num_keypoints not in (0, count := len(data.keypoints.names)):
        raise InputError(
            f"The model has {outputs.num_keypoints} keypoints and the data has {count}. Build it for {count}."
        )
    _order_classes(model, data.train.classes)


def _order_classes(model: Detector, classes: Sequence[str]) -> None:
    """Reorder the model's class layers, so that each class that it knows by name keeps what was learnt for it."""
    known = model.class_names[1:]
    if len(known) != len(classes) or list(known) == list(classes):
        return
    state = model.state_dict()
    if model.outputs.num_classes and any(re.match(layer, key) for layer in model.class_layers for key in state):
        transfer(model, state, "the model", known, classes)
    elif moved := [known[own - 1] for own, label in matching_labels(known, classes).items() if own != label]:
        raise InputError(
            f"The data has {moved[0]!r} at another place than the model's class_names, and the model names no "
            f"`class_layers` that could be reordered. Name them, or pass classes={list(known)} for the model's order. "
            "To learn the classes anew, set model.class_names = ()."
        )
    model.class_names = [BACKGROUND, *classes]


def is_custom(name: object) -> bool:
    """True if that `model.name` stands for a model that was built in Python, which no config can build."""
    return name == custom.NAME


def describe_model(model: Detector) -> dict[str, Any]:
    """Return the `model` section that stands for a passed model in its run's config."""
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
