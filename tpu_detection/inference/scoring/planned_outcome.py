"""The images that a model or a results file is to be scored on, known before anything is detected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_detection.core.records import Split
from tpu_detection.core.specs import Task
from tpu_detection.data.identity.history import History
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
