"""Watch a run's steps: show and log the losses, time them, and notice compiles and divergence."""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint import Progress
from tpu_detection.runtime.audit import StepRecord

logger = logging.getLogger(__name__)

_PATIENCE = 10
"""Steps in a row with a wild loss before the run is given up."""
_WILD_LOSS = 1e6
_LOGGED_POINTS, _MOST_STEPS_A_POINT = 500, 100
_PACED_STEPS = 10
_JUDGED_STEPS, _MOST_WAITING = 50, 0.2


def diverged(step: int, reason: str) -> InputError:
    return InputError(
        f"Training diverged by step {step}: {reason}. Lower optimizer.lr, lengthen schedule.warmup_steps, "
        "or set optimizer.clip_norm."
    )


class StepResult(NamedTuple):
    step: int
    """Counts from 1."""
    rate: float
    losses: Mapping[str, float]
    gradient_norm: float
    seconds: float
    waiting: float
    """The part of `seconds` that went on waiting for the loader."""


class Pace:
    """The time a step, over the last few. A single step's cannot be read, as it overlaps with its neighbours."""

    def __init__(self) -> None:
        self._marks = deque([time.monotonic()], maxlen=_PACED_STEPS + 1)

    def count_step(self) -> None:
        self._marks.append(time.monotonic())

    def seconds(self) -> float:
        """Call it when the device has just finished a step. That moves the latest step's mark to now."""
        self._marks[-1] = time.monotonic()
        return (self._marks[-1] - self._marks[0]) / (len(self._marks) - 1)


class LossMonitor:
    """Logs the means of a few steps at a time, counts skipped steps, and stops a run that has diverged."""

    def __init__(
        self, total_steps: int, batch_size: int, progress: Progress, log: Callable[[dict[str, Any]], None]
    ) -> None:
        self._total_steps, self._batch_size, self._progress, self._log = total_steps, batch_size, progress, log
        self._interval = min(math.ceil(total_steps / _LOGGED_POINTS), _MOST_STEPS_A_POINT)
        self._window: list[StepResult] = []

    def add(self, result: StepResult) -> None:
        progress, total = self._progress, sum(result.losses.values())
        progress.step = result.step
        is_finite = math.isfinite(total + result.gradient_norm)
        if is_finite:
            self._window.append(result)
        else:
            progress.nonfinite_steps += 1
        is_last = result.step == self._total_steps
        if result.step % self._interval == 0 or is_last:
            self.flush()

        progress.consecutive_bad_steps = 0 if is_finite and total < _WILD_LOSS else progress.consecutive_bad_steps + 1
        if progress.consecutive_bad_steps >= (min(2, result.step) if is_last else _PATIENCE):
            wild = [f"{name} is {value:.3g}" for name, value in result.losses.items() if not value < 1e3]
            cause = ", ".join(wild) or "the gradient is not finite"
            raise diverged(
                result.step, f"{cause}, and the last {progress.consecutive_bad_steps} steps were all like that"
            )

    def flush(self) -> None:
        if not self._window:
            return
        window, self._window = self._window, []
        losses = {name: statistics.fmean(each.losses[name] for each in window) for name in window[0].losses}
        seconds = sum(each.seconds for each in window)
        self._log(
            {
                "step": window[-1].step,
                "lr": window[-1].rate,
                "loss": sum(losses.values()),
                **losses,
                "gradient_norm": statistics.fmean(each.gradient_norm for each in window),
                "images_per_second": len(window) * self._batch_size / seconds,
                "waiting_share": sum(each.waiting for each in window) / seconds,
            }
        )


class InputMonitor:
    """Warns, once, when the device waits for the loader."""

    def __init__(self) -> None:
        self._recent: deque[StepResult] = deque(maxlen=_JUDGED_STEPS)
        self._warned = False

    def add(self, result: StepResult) -> None:
        self._recent.append(result)
        share = sum(each.waiting for each in self._recent) / sum(each.seconds for each in self._recent)
        if len(self._recent) == _JUDGED_STEPS and share > _MOST_WAITING and not self._warned:
            self._warned = True
            logger.warning(
                f"The last {_JUDGED_STEPS} steps spent {share:.0%} of their time waiting for input. Keep the images "
                "on a local disk, raise data.workers, or shrink any that are far larger than the canvas."
            )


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
