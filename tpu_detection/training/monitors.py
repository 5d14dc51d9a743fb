"""Watch a run's steps: time them, and notice compiles and divergence."""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Hashable

from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint import Progress
from tpu_detection.runtime.audit import StepRecord
from tpu_detection.training.callbacks import StepResult

logger = logging.getLogger(__name__)

_PATIENCE = 10
"""Steps in a row with a wild loss before the run is given up."""
_WILD_LOSS = 1e6
_PACED_STEPS = 10


def diverged(step: int, reason: str) -> InputError:
    return InputError(
        f"Training diverged by step {step}: {reason}. Lower optimizer.lr, lengthen schedule.warmup_steps, "
        "or set optimizer.clip_norm."
    )


class Pace:
    """The time a step, over the last few. A single step's cannot be read, as it overlaps with its neighbours."""

    def __init__(self) -> None:
        self._marks = deque([time.monotonic()], maxlen=_PACED_STEPS + 1)

    def count_step(self) -> None:
        self._marks.append(time.monotonic())

    def seconds(self) -> float:
        """Call it when the device has just finished a step. That moves the latest step's mark to now."""
        if len(self._marks) == 1:  # The step was launched before this pace began.
            return max(time.monotonic() - self._marks[0], 1e-6)
        self._marks[-1] = time.monotonic()
        return (self._marks[-1] - self._marks[0]) / (len(self._marks) - 1)


def count_step(progress: Progress, result: StepResult, total_steps: int) -> None:
    """Note the step in `progress`, and raise if the run has diverged."""
    loss = sum(result.losses.values())
    is_finite = math.isfinite(loss + result.gradient_norm)
    streak = 0 if is_finite and loss < _WILD_LOSS else progress.consecutive_bad_steps + 1
    progress.step, progress.consecutive_bad_steps = result.step, streak
    progress.nonfinite_steps += not is_finite
    if streak >= (min(2, result.step) if result.step == total_steps else _PATIENCE):
        wild = [f"{name} is {value:.3g}" for name, value in result.losses.items() if not value < 1e3]
        cause = ", ".join(wild) or "the gradient is not finite"
        raise diverged(result.step, f"{cause}, and the last {streak} steps were all like that")


class StepMonitor:
    """Times the steady steps, and warns of the first one that compiles."""

    def __init__(self) -> None:
        self._shapes: set[Hashable] = set()
        self._steady: list[float] = []
        self._others: list[float] = []
        self._warned_of_compile = False
        self._fallbacks: set[str] = set()

    @property
    def step_seconds(self) -> float | None:
        """The median steady step. A run too short to have one gives its quickest step."""
        return statistics.median(self._steady) if self._steady else min(self._others, default=None)

    def add(self, step: int, shape: Hashable, seconds: float, record: StepRecord, *, overlapped: bool) -> None:
        """overlapped: whether `seconds` includes a whole step's wait for the device."""
        seen = shape in self._shapes
        self._shapes.add(shape)
        (self._steady if seen and overlapped and not record.compiles else self._others).append(seconds)
        if seen and record.compiles and not self._warned_of_compile:
            self._warned_of_compile = True
            logger.warning("Step %d compiled again for shapes that it has seen, which is slow: %s", step, record)
        self.check_fallbacks(f"Step {step}", record)

    def check_fallbacks(self, where: str, record: StepRecord) -> None:
        if new := {fallback.op for fallback in record.fallbacks} - self._fallbacks:
            self._fallbacks |= new
            logger.warning("%s fell back to the CPU, which is slow: %s", where, ", ".join(sorted(new)))
