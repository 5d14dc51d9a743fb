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
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

_MAX_BAD_STEPS = 10
"""The run counts as diverged after this many steps in a row with a loss spike, a NaN or an infinity."""
_LOSS_SPIKE = 1e6
_TIMED_STEPS = 10


def diverged(step: int, reason: str) -> InputError:
    return InputError(
        f"Training diverged by step {step}: {reason}. Lower optimizer.lr, lengthen schedule.warmup_steps, "
        "or set optimizer.clip_norm."
    )


class StepTimer:
    """Measures the mean time of the last few steps. One step cannot be timed alone, as it overlaps its neighbours."""

    def __init__(self) -> None:
        self._marks = deque([time.monotonic()], maxlen=_TIMED_STEPS + 1)

    def count_step(self) -> None:
        self._marks.append(time.monotonic())

    def seconds(self) -> float:
        """Return the mean time per step. Call it just after the device has finished a step, which it marks as now."""
        if len(self._marks) == 1:  # The step was launched before this timer was made.
            return max(time.monotonic() - self._marks[0], 1e-6)
        self._marks[-1] = time.monotonic()
        return (self._marks[-1] - self._marks[0]) / (len(self._marks) - 1)


def count_step(progress: Progress, result: StepResult, total_steps: int) -> None:
    """Note the step in `progress`, and raise if the run has diverged."""
    loss = sum(result.losses.values())
    is_finite = math.isfinite(loss + result.gradient_norm)
    streak = 0 if is_finite and loss < _LOSS_SPIKE else progress.consecutive_bad_steps + 1
    progress.step, progress.consecutive_bad_steps = result.step, streak
    progress.nonfinite_steps += not is_finite
    if streak >= (min(2, result.step) if result.step == total_steps else _MAX_BAD_STEPS):
        spiked = [f"{name} is {value:.3g}" for name, value in result.losses.items() if not value < 1e3]
        cause = ", ".join(spiked) or "the gradient is not finite"
        raise diverged(result.step, f"{cause}, after {counted(streak, 'unstable step')} in a row")


class StepMonitor:
    """Times the steady-state steps, and warns of the first recompile and of each new CPU fallback."""

    def __init__(self) -> None:
        self._shapes: set[Hashable] = set()
        self._steady: list[float] = []
        self._others: list[float] = []
        self._warned_of_compile = False
        self._fallbacks: set[str] = set()

    @property
    def step_seconds(self) -> float | None:
        """The median time of a steady-state step, or the quickest step's time if the run was too short for one."""
        return statistics.median(self._steady) if self._steady else min(self._others, default=None)

    def add(self, step: int, shape: Hashable, seconds: float, record: StepRecord, *, overlapped: bool) -> None:
        """Record a step. `overlapped` is True if `seconds` includes waiting for the device to run a whole step."""
        seen = shape in self._shapes
        self._shapes.add(shape)
        (self._steady if seen and overlapped and not record.compiles else self._others).append(seconds)
        if seen and record.compiles and not self._warned_of_compile:
            self._warned_of_compile = True
            logger.warning("Step %d compiled again although its shapes are not new, which is slow: %s", step, record)
        self.check_fallbacks(f"Step {step}", record)

    def check_fallbacks(self, where: str, record: StepRecord) -> None:
        if new := {fallback.op for fallback in record.fallbacks} - self._fallbacks:
            self._fallbacks |= new
            logger.warning("%s fell back to the CPU, which is slow: %s", where, ", ".join(sorted(new)))
