"""Build the model that a config describes, and tell its canvases without building it."""

from tpu_detection.config import Config
from tpu_detection.core.canvas import Size
from tpu_detection.models.detector import Detector
from tpu_detection.models.family import LabelSpace
from tpu_detection.models.registry import family_of

COCO_KEYPOINTS = 17


def build_model(
    config: Config, num_classes: int, *, num_keypoints: int | None = None, load_weights: bool = True
) -> Detector:
    """num_classes counts the background. Without `load_weights` the architecture is the same."""
    labels = LabelSpace(num_classes, num_keypoints or COCO_KEYPOINTS)
    return family_of(config.model.name).build(config.model, labels, load_weights)


def model_canvases(config: Config) -> list[Size]:
    """The canvases on which the model infers, and on which it trains unless large-scale jitter is on."""
    return list(config.data.canvases or config.model.inputs.default_canvases())


def canvases_in_use(config: Config) -> list[Size]:
    """Of the default canvases the third is for mixed batches, which the trainer and the predictor never make."""
    canvases = model_canvases(config)
    return canvases[:2] if canvases == config.model.inputs.default_canvases() else canvases
