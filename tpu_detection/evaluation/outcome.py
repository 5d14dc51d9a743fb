"""What a model found in labelled images. Scores, reports and comparisons are all made from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from tpu_detection.core.records import Detection, Record, Split
from tpu_detection.core.specs import Task
from tpu_detection.evaluation.metrics import Detections


@dataclass(frozen=True)
class Outcome:
    truth: Split
    detections: Detections
    """Their labels are those of `truth`."""
    tasks: Sequence[Task]
    load_image: Callable[[Record], Image.Image]


def relabelled(found: Sequence[Detection], labels: Mapping[int, int]) -> list[Detection]:
    """Give each detection its new label, and drop those whose label has none."""
    return [replace(each, label=labels[each.label]) for each in found if each.label in labels]
