"""Build the model that a config describes, and find its canvases without building it."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from tpu_detection.config import Config, ModelConfig
from tpu_detection.config.families import custom, detr
from tpu_detection.config.families.family import Family, LabelSpace
from tpu_detection.config.families.registry import family_of
from tpu_detection.core.canvas import Size
from tpu_detection.errors import InputError
from tpu_detection.models.common.building import build_with_torchvision
from tpu_detection.models.detector import Detector
from tpu_detection.models.detr.convert import build_with_transformers

COCO_KEYPOINTS = 17


def _refuse_custom(*_: object) -> NoReturn:
    raise InputError(
        "This model was built in Python, and a run stores no code. Build it again and pass it: "
        "tpu_detection.load(run, model=my_model) gives it its weights, for tpu_detection.evaluate and "
        "tpu_detection.predict, and tpu_detection.train(data, run, model=my_model) resumes training."
    )


_BUILDERS: dict[Family, Callable[[ModelConfig, LabelSpace, bool], Detector]] = {
    detr.FAMILY: build_with_transformers,
    custom.FAMILY: _refuse_custom,
}
"""The other families are built by their standalone modules, and then made static."""


def build_model(
    config: Config,
    num_classes: int,
    *,
    num_keypoints: int | None = None,
    load_weights: bool = True,
    class_names: Sequence[str] = (),
) -> Detector:
    """Build the config's model, with the same architecture whether or not `load_weights` is set.

    `num_classes` includes the background. Only public weights are loaded: the trainer loads those at `weights_place`.
    """
    labels = LabelSpace(num_classes, num_keypoints or COCO_KEYPOINTS, class_names)
    build = _BUILDERS.get(family_of(config.model.name), build_with_torchvision)
    return build(config.model, labels, load_weights and not config.model.weights_place)


def model_canvases(config: Config) -> list[Size]:
    """Return the canvases for inference. Training uses them too, unless large-scale jitter is on."""
    return list(config.data.canvases or config.model.inputs.default_canvases())


def canvases_in_use(config: Config) -> list[Size]:
    """Return `model_canvases` without the default square, since the trainer and predictor never mix shapes."""
    canvases = model_canvases(config)
    return canvases[:2] if canvases == config.model.inputs.default_canvases() else canvases
