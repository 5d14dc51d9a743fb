"""Build the model that a config describes, and tell its canvases without building it."""

from collections.abc import Sequence

from tpu_detection.config import Config
from tpu_detection.config.families.family import LabelSpace
from tpu_detection.config.families.registry import family_of
from tpu_detection.core.canvas import Size
from tpu_detection.models.detector import Detector

COCO_KEYPOINTS = 17


def build_model(
    config: Config,
    num_classes: int,
    *,
    num_keypoints: int | None = None,
    load_weights: bool = True,
    class_names: Sequence[str] = (),
) -> Detector:
    """num_classes counts the background. Without `load_weights` the architecture is the same.

    Only public weights are loaded here. Those at `weights_place` are the trainer's to load.
    """
    labels = LabelSpace(num_classes, num_keypoints or COCO_KEYPOINTS, class_names)
    return family_of(config.model.name).build(config.model, labels, load_weights and not config.model.weights_place)


def model_canvases(config: Config) -> list[Size]:
    """The canvases on which the model infers, and on which it trains unless large-scale jitter is on."""
    return list(config.data.canvases or config.model.inputs.default_canvases())


def canvases_in_use(config: Config) -> list[Size]:
    """Of the default canvases the third is for mixed batches, which the trainer and the predictor never make."""
    canvases = model_canvases(config)
    return canvases[:2] if canvases == config.model.inputs.default_canvases() else canvases
