"""What a model found in labelled images. Scores, reports and comparisons are all made from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image

from tpu_detection.core.records import Record, Split
from tpu_detection.core.specs import Task
from tpu_detection.evaluation.metrics import Detections


@dataclass(frozen=True)
class Outcome:
    truth: Split
    detections: Detections
    """Their labels are those of `truth`."""
    tasks: Sequence[Task]
    load_image: Callable[[Record], Image.Image]
