"""The callbacks that every run has: its log, its progress bar, its warnings and early stopping."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from tqdm import tqdm

from tpu_detection.core.log_rows import EvaluationRow, LogRow, TrainingRow
from tpu_detection.training.callbacks import Callback, RunView, StepResult
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

_ROWS_PER_RUN, _MAX_STEPS_PER_ROW = 500, 100
_MEASURED_STEPS, _MAX_WAITING_SHARE = 50, 0.2


class RunLog(Callback):
    """Passes `write` a row for each evaluation, and a row of means every few steps."""

    def __init__(self, write: Callable[[LogRow], None]) -> None:
        self._write = write
        self._window: list[StepResult] = []

    def on_step(self, run: RunView, result: StepResult) -> None:
        if math.isfinite(sum(result.losses.values()) + result.gradient_norm):
            self._window.append(result)
        if result.step % min(math.ceil(run.total_steps / _ROWS_PER_RUN), _MAX_STEPS_PER_ROW) == 0:
            self._flush(run)

    def on_evaluation(self, run: RunView, scores: Mapping[str, float]) -> None:
        self._flush(run)
        self._write(EvaluationRow(run.step, scores))
        tasks = [key.removesuffix("_ap") for key in scores if key.endswith("_ap")]
        parts = (f"{task} AP {scores[f'{task}_ap']:.1f} (AP50 {scores[f'{task}_ap50']:.1f})" for task in tasks)
        logger.info("Step %d: %s", run.step, ", ".join(parts))

    def state_dict(self) -> dict[str, Any]:
        return {"window": self._window}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window = [StepResult(*each) for each in state["window"]]

    def _flush(self, run: RunView) -> None:
        if not self._window:
            return
        window, self._window = self._window, []
        losses = {name: statistics.fmean(each.losses[name] for each in window) for name in window[0].losses}
        seconds = sum(each.seconds for each in window)
        row = TrainingRow(
            step=window[-1].step,
            lr=window[-1].rate,
            loss=sum(losses.values()),
            losses=losses,
            gradient_norm=statistics.fmean(each.gradient_norm for each in window),
            images_per_second=len(window) * run.config.train.batch_size / seconds,
            waiting_share=sum(each.waiting for each in window) / seconds,
        )
        self._write(row)


class ProgressBar(Callback):
    def __init__(self, bar: tqdm) -> None:
        self._bar = bar

    def on_step(self, run: RunView, result: StepResult) -> None:
        self._bar.set_postfix_str(f"loss {sum(result.losses.values()):.3f}", refresh=False)
        self._bar.update()


class SpeedReport(Callback):
    """Reports once the throughput and the expected training time, and warns once if the device waits for input."""

    def __init__(self) -> None:
        self._recent: deque[StepResult] = deque(maxlen=_MEASURED_STEPS)
        self._reported = self._warned = False

    def on_step(self, run: RunView, result: StepResult) -> None:
        self._recent.append(result)
        if len(self._recent) < _MEASURED_STEPS:
            return
        if not self._reported:
            self._reported = True
            seconds = statistics.median(each.seconds for each in self._recent)
            minutes = math.ceil(run.total_steps * seconds / 60)
            duration = counted(minutes, "minute") if minutes < 120 else f"{minutes / 60:.1f} hours"
            logger.info(
                f"Measured: {run.config.train.batch_size / seconds:.3g} images per second. At that throughput "
                f"training takes about {duration}, plus the time to compile and evaluate."
            )
        share = sum(each.waiting for each in self._recent) / sum(each.seconds for each in self._recent)
        if share > _MAX_WAITING_SHARE and not self._warned:
            self._warned = True
            logger.warning(
                f"The last {_MEASURED_STEPS} steps spent {share:.0%} of their time waiting for input. Keep the images "
                "on a local disk, raise data.workers, or shrink any that are far larger than the canvas."
            )


class EarlyStopping(Callback):
    """Stops after `train.patience` evaluations in a row without a higher AP of the model's own task."""

    def __init__(self) -> None:
        self._best, self._waited = -1.0, 0

    def on_evaluation(self, run: RunView, scores: Mapping[str, float]) -> None:
        task, patience = run.config.model.task, run.config.train.patience
        self._waited = 0 if scores[f"{task}_ap"] > self._best else self._waited + 1
        self._best = max(self._best, scores[f"{task}_ap"])
        if patience and self._waited >= patience and run.step < run.total_steps:
            waited = counted(patience, "evaluation")
            logger.info("Stopping early: %s AP has not risen above %.1f for %s.", task, self._best, waited)
            run.request_stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]
