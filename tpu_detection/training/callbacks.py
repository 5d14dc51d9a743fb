"""Callbacks: code that watches a run, and may stop it."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from tpu_detection.config import Config
from tpu_detection.errors import InputError
from tpu_detection.process.hurry import waiting_for
from tpu_detection.runs.checkpoint import Progress

_SECONDS_AFTER_A_SIGNAL = 8


class StepResult(NamedTuple):
    """One training step, in plain numbers."""

    step: int
    """The step's number, counted from 1."""
    rate: float
    losses: Mapping[str, float]
    gradient_norm: float
    """The norm before clipping. If it is not finite, the step was skipped."""
    seconds: float
    waiting: float
    """The part of `seconds` that was spent waiting for the data loader."""


class RunView:
    """What a callback sees of a run: its `folder`, `config`, `classes`, `step` and `total_steps`."""

    def __init__(
        self, folder: str, config: Config, classes: Sequence[str], total_steps: int, progress: Progress
    ) -> None:
        self.folder, self.config, self.classes, self.total_steps = folder, config, classes, total_steps
        self._progress = progress
        self.save_requested = False

    @property
    def step(self) -> int:
        """The number of completed steps. In `on_start` it is above 0 for a resumed run."""
        return self._progress.step

    def request_stop(self) -> None:
        """End the training. The run is then saved, scored and reported like one that reached its last step."""
        self._progress.stop_requested = True

    def request_save(self) -> None:
        self.save_requested = True


class Callback:
    """Subclass this to watch a run, and pass it in `train(callbacks=[...])`. On a slice, only one host calls it."""

    def on_start(self, run: RunView) -> None:
        """Called before the first step, and again when the run resumes."""

    def on_step(self, run: RunView, result: StepResult) -> None:
        """Called after each step. The device may already be running the next one."""

    def on_checkpoint(self, run: RunView, folder: str) -> None:
        """Called after a checkpoint has been written to `folder`."""

    def on_evaluation(self, run: RunView, scores: Mapping[str, float]) -> None:
        """Called after each evaluation. A run that resumes from the checkpoint just before it evaluates again."""

    def on_end(self, run: RunView, metrics: Mapping[str, Any]) -> None:
        """Called when the run has finished, or has saved and stopped. `metrics["finished"]` tells which."""

    def state_dict(self) -> dict[str, Any]:
        """Return JSON values to store in each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. Called when the run resumes, before `on_start`."""


def checked_callbacks(callbacks: Any) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    if wrong := [each for each in listed if not isinstance(each, Callback)]:
        raise InputError(f"callbacks holds {wrong[0]!r}. Pass instances of a subclass of tpu_detection.Callback.")
    return listed


def time_limit() -> AbstractContextManager[None]:
    """Limit a callback's time after a stop signal, so that one that hangs cannot keep the run from saving."""
    return waiting_for("a callback", _SECONDS_AFTER_A_SIGNAL)


class Callbacks:
    """Calls each callback in turn. The first error is kept in `failure`, so that the run can save before raising it."""

    def __init__(self, callbacks: Sequence[Callback], run: RunView) -> None:
        self.run = run
        self.failure: Exception | None = None
        seen: Counter[str] = Counter()
        self._by_name = {}
        for each in callbacks:
            seen[name := type(each).__name__] += 1
            self._by_name[f"{name}-{seen[name]}"] = each

    def each(self, call: Callable[[Callback], object]) -> dict[str, Any]:
        """Return the result of `call` for each callback that did not fail, by the callback's name."""
        results = {}
        for name, callback in self._by_name.items():
            try:
                with time_limit():
                    results[name] = call(callback)
            except Exception as error:
                self.failure = self.failure or error
        return results

    def restore(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self._by_name.keys():
            self._by_name[name].load_state_dict(states[name])


def saved_state(callback: Callback) -> Any:
    state = callback.state_dict()
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{type(callback).__name__}.state_dict cannot be saved: {error}. Return only numbers, text, lists "
            "and dicts."
        ) from error
