"""The images that a model or a results file is to be scored on, known before anything is detected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_detection.core.records import Split
from tpu_detection.core.specs import Task
from tpu_detection.data.identity.history import History
from tpu_detection.data.reading.hub_datasets import as_files
from tpu_detection.data.reading.merging import Place, as_places
from tpu_detection.errors import InputError
from tpu_detection.evaluation.outcome import Outcome

if TYPE_CHECKING:  # A results file is scored without torch.
    from tpu_detection.inference.ready_detector import ReadyDetector


@dataclass(frozen=True)
class PlannedOutcome:
    truth: Split
    tasks: Sequence[Task]
    history: History
    finish: Callable[[Split], Outcome]
    """Returns the outcome on `truth`, or on a copy of it with fewer images. A model detects only then."""
    detector: "ReadyDetector | None" = None


def data_places(data: Place | Sequence[Place]) -> Sequence[str]:
    """Return the paths or URLs of the data sets to score on."""
    if (places := as_places(data) or as_files(data, None)) is None:
        raise InputError(f"data is a {type(data).__name__}. Give the path of a labelled data set.")
    return places
