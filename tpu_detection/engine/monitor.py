"""Watch a run's steps: show and log the losses, time them, and notice compiles and divergence."""

import logging
import math
import statistics
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from tqdm import tqdm

from tpu_detection.errors import InputError
from tpu_detection.runtime.audit import StepRecord

logger = logging.getLogger(__name__)

_PATIENCE = 10
"""Steps in a row with a wild loss before the run is given up."""
_WILD_LOSS = 1e6
_LOGGED_POINTS = 500


def progress_bar(description: str, total: int, unit: str, **options: Any) -> tqdm:
    # In a log file every update stays, so make few.
    interval = 0.5 if sys.stderr.isatty() else 20
    return tqdm(desc=description, total=total, unit=unit, mininterval=interval, maxinterval=60, **options)


def diverged(step: int, reason: str) -> InputError:
    return InputError(
        f"Training diverged by step {step}: {reason}. Lower optimizer.lr, lengthen schedule.warmup_steps, "
        "or set optimizer.clip_norm."
    )


class LossMonitor:
    """Logs the mean losses of a few steps at a time, and stops a run that has diverged."""

    def __init__(self, total_steps: int, log: Callable[[dict[str, Any]], None]) -> None:
        self.nonfinite_steps = 0
        self._total_steps, self._log = total_steps, log
        self._interval = math.ceil(total_steps / _LOGGED_POINTS)
        self._window: list[dict[str, float]] = []
        self._wild_streak = 0

    def add(self, step: int, rate: float, losses: Mapping[str, float]) -> None:
        """step counts from 1."""
        total = sum(losses.values())
        if math.isfinite(total):
            self._window.append({"loss": total, **losses})
        else:
            self.nonfinite_steps += 1
        is_last = step == self._total_steps
        if self._window and (step % self._interval == 0 or is_last):
            means = {name: statistics.fmean(row[name] for row in self._window) for name in self._window[0]}
            self._log({"step": step, "lr": rate, **means})
            self._window.clear()

        self._wild_streak = 0 if total < _WILD_LOSS else self._wild_streak + 1
        if self._wild_streak >= (min(2, step) if is_last else _PATIENCE):
            wild = ", ".join(f"{name} is {value:.3g}" for name, value in losses.items() if not value < 1e3)
            raise diverged(step, f"{wild}, and the last {self._wild_streak} steps were all like that")


class StepMonitor:
    """Times the steady steps, and warns of the first one that compiles."""

    def __init__(self) -> None:
        self._shapes: set[Hashable] = set()
        self._steady: list[float] = []
        self._others: list[float] = []
        self._warned_of_compile = False
        self._fallbacks: set[str] = set()

    @property
    def step_seconds(self) -> float:
        """The median steady step. A run too short to have one gives its quickest step."""
        return statistics.median(self._steady) if self._steady else min(self._others)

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
