"""The training loop: steps, with checkpoints and evaluations between them."""

import logging
import time
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tpu_detection.backend.peers import PeerLost
from tpu_detection.core.padding import with_slots
from tpu_detection.data.loading.batch_maker import BatchMaker, Padded
from tpu_detection.data.loading.loader import default_workers, load_batches
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import detection_limit
from tpu_detection.inference.batching import PaddedPredictor
from tpu_detection.inference.scoring.model_outcome import detect, scored_tasks
from tpu_detection.inference.tiles import tiled
from tpu_detection.process.hurry import waiting_for
from tpu_detection.process.progress import progress_bar
from tpu_detection.runs.checkpoint import Progress
from tpu_detection.runs.run_folder import PROFILE, PROGRAMS, RunFolder
from tpu_detection.runtime.audit import Audit, audit
from tpu_detection.runtime.batch_layout import host_positions, inference_batch
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.profiler import Profiler
from tpu_detection.runtime.program_cache import StoredPrograms
from tpu_detection.training import schedule
from tpu_detection.training.artifacts import Outputs
from tpu_detection.training.callbacks import Callback, Callbacks, RunView, StepResult, saved_state
from tpu_detection.training.label_check import images_to_check, training_outcome
from tpu_detection.training.monitors import StepMonitor, StepTimer, count_step
from tpu_detection.training.parent import compare_with_parent, identify_parent, not_compared
from tpu_detection.training.planning.corrections import objects_to_reach
from tpu_detection.training.planning.plan import Plan
from tpu_detection.training.signals import Stop, StopRequest
from tpu_detection.training.standard_callbacks import EarlyStopping, ProgressBar, RunLog, SpeedReport
from tpu_detection.training.step import Outcome, TrainStep

logger = logging.getLogger(__name__)

_LOADER_SECONDS = 2
"""How long to wait for a batch after a stop signal. The run then saves without that step."""


class _Loaded(NamedTuple):
    parts: list[Padded]
    slots: int
    waiting: float

    @property
    def shape(self) -> Hashable:
        return self.parts[0][0].pixels.shape, self.slots


class _Launched(NamedTuple):
    """A step that the device may still be running."""

    number: int
    lr: float
    outcomes: list[Outcome]
    waiting: float


class Trainer:
    """Runs the loop in lockstep on every host. Only the first host writes the outputs and calls the callbacks."""

    def __init__(
        self, plan: Plan, data: TrainingData, step: TrainStep, device: Device, progress: Progress, folder: RunFolder
    ) -> None:
        config, self._folder = plan.record.config, folder.location
        self._config, self._data, self._order, self._step = config, data, plan.order, step
        self._device, self._hosts, self._progress = device, device.hosts, progress
        self._outputs, self._total_steps = Outputs(folder, plan.record, data, progress), plan.total_steps
        programs = self._folder / f"{PROGRAMS}-{device.hosts.index}"
        self._programs = StoredPrograms(programs, device.front_end.program_folder())
        self._programs.restore()
        # A run's scores and thresholds must be those that `evaluate` and `predict` get from its checkpoint.
        self._detecting = detecting = device.for_detecting(config.stated_precision)
        batch_size = inference_batch(config, detecting)
        predictor = PaddedPredictor.of(step.result, detecting, canvases=config.data.canvases, batch_size=batch_size)
        self._predictor = tiled(predictor, data.tile)
        self._run = RunView(self._folder.text, config, data.train.classes, self._total_steps, progress)
        self._timing = StepMonitor()
        self._max_detections = detection_limit(data.val, scored_tasks(data.task))
        self._max_slots = data.slot_counts(config)[-1]
        self._saved_at, self._saved_step = time.monotonic(), progress.step
        self._shapes: set[Hashable] = set()

    def train(
        self, stop_request: StopRequest, callbacks: Sequence[Callback], *, profile: bool
    ) -> tuple[Stop, dict[str, Any]]:
        """Train until the end or a stop. Return the reason for stopping (`Stop.NO` if finished) and the metrics."""
        progress, first, is_first = self._progress, self._progress.step, self._hosts.is_first
        if first == 0:
            progress.parent = self._hosts.on_first(partial(identify_parent, self._config))
        if self._device.front_end.compiles and is_first:
            logger.info("The first step on each canvas compiles, which can take minutes.")
        bar = progress_bar("Training", self._total_steps, "step", initial=first, disable=not is_first)
        own = [RunLog(self._outputs.log), ProgressBar(bar), SpeedReport(), EarlyStopping()]
        self._callbacks = Callbacks([*own, *callbacks] if is_first else [], self._run)
        self._callbacks.restore(progress.callbacks)
        self._profiler = Profiler(self._device, self._folder / PROFILE) if profile and is_first else None
        with audit(lines=False) as report, self._device.reproducible(), bar, ExitStack() as stack:
            if self._profiler:
                stack.callback(self._profiler.close)
            self._callbacks.each(lambda each: each.on_start(self._run))
            self._callbacks.each(saved_state)  # Fail early if a callback's state cannot be saved.
            batches = stack.enter_context(closing(self._batches(range(first, self._total_steps))))
            stop, scores = self._train_and_validate(batches, stop_request, report)

        metrics: dict[str, Any] = {
            "version": 1,
            **({} if stop else scores),
            "max_detections": self._max_detections,
            "most_objects": objects_to_reach(self._data),
            "finished": not stop,
            "stopped_early": not stop and progress.step < self._total_steps,
            "compiles": report.compiles,
            "fallbacks": report.fallback_count,
            "step_seconds": self._timing.step_seconds,
            "steps": progress.step,
            "resumed_from_step": first,
            "nonfinite_steps": progress.nonfinite_steps,
            "device": self._device.name,
            "devices": self._device.chips,
            "precision": self._device.precision,
        }
        result = metrics
        if not stop:
            self._programs.discard()
            result = self._finish(metrics, stop_request)
            metrics["best_step"] = result["best_step"]
        elif stop == Stop.FAILED and progress.step:
            logger.info("Step %d is saved. Fix the error, and run the same command again to resume.", progress.step)
        # Trackers take only flat values, so callbacks do not get the figures of each class.
        self._callbacks.each(lambda each: each.on_end(self._run, metrics))
        if stop in (Stop.NO, Stop.OUT_OF_TIME, Stop.FAILED) and self._callbacks.failure:
            raise self._callbacks.failure
        if stop == Stop.FAILED:
            raise PeerLost("Another process of this job has failed, and its log says why.")
        return stop, result

    def _finish(self, metrics: dict[str, Any], stop_request: StopRequest) -> dict[str, Any]:
        """Write the run's results. Only then, when it cannot harm them, check its labels and score its parent."""
        result, outputs = self._hosts.on_first(partial(self._outputs.finish, metrics)), self._outputs
        self._check_labels(result, stop_request)
        if (parent := self._progress.parent) is None:
            return result
        if self._hosts.on_first(lambda: bool(stop_request.reason)):
            entry: dict[str, Any] | None = not_compared(parent, "The run had to stop before it could be scored.")
        else:
            entry = compare_with_parent(
                parent, self._config, self._data, self._detecting, outputs.outcome, self._max_detections
            )
        return self._hosts.on_first(partial(outputs.add_parent, result, entry))

    def _check_labels(self, metrics: dict[str, Any], stop_request: StopRequest) -> None:
        data, inputs, compiles = self._data, self._step.result.inputs, self._device.front_end.compiles
        records = images_to_check(data, self._config, self._progress.step, inputs, compiles)
        with self._device.reproducible():
            outcome = training_outcome(self._predictor, data, records, self._hosts, lambda: bool(stop_request.reason))
        self._hosts.on_first(partial(self._outputs.add_label_errors, metrics, outcome))

    def _train_and_validate(
        self, batches: Iterator[list[Padded]], stop_request: StopRequest, report: Audit
    ) -> tuple[Stop, dict[str, float]]:
        progress, total = self._progress, self._total_steps
        scores: dict[str, float] = {}
        period = self._config.train.eval_every * self._order.steps_per_epoch
        # A checkpoint is written before its evaluation, so a resumed run may have to start with that evaluation.
        for end in [each for each in (*range(period, total, period), total) if each >= progress.step]:
            if self._agreed_stop(Stop.NO):
                return Stop.FAILED, {}
            if progress.step < end and not (progress.stop_requested and progress.step):
                with stop_request.deferring_signals():
                    stop = self._train_until(end, batches, stop_request, report)
                if stop and (stop, progress.step) != (Stop.OUT_OF_TIME, total):
                    return stop, {}
            elif progress.stop_requested and scores:
                break
            scores = self._validate()
            self._timing.check_fallbacks("Evaluation", report.step())
            self._programs.store()
        return self._agreed_stop(Stop.NO), scores

    def _agreed_stop(self, own: Stop) -> Stop:
        """Return the most urgent reason to stop that any host has, and share a callback's request to stop."""
        failed = Stop.FAILED if self._callbacks.failure else Stop.NO
        stop, requested = self._hosts.most(max(own, failed), self._progress.stop_requested)
        self._progress.stop_requested = bool(requested)
        return Stop(stop)

    def _train_until(self, end: int, batches: Iterator[list[Padded]], stop_request: StopRequest, report: Audit) -> Stop:
        """Train up to step `end` or a stop, and save a checkpoint in either case."""
        running, timer = None, StepTimer()
        for step in range(self._progress.step, end):
            started = time.monotonic()
            loaded = self._load(batches)
            # A compile takes minutes, during which no signal handler can run. So save before one begins.
            will_compile = loaded is not None and self._device.front_end.compiles and loaded.shape not in self._shapes
            if running and (loaded is None or will_compile):
                self._record(running, timer)
                running = None
                self._save()
            if loaded is None or (will_compile and self._hosts.most(stop_request.reason)[0] >= Stop.INTERRUPTED):
                return self._agreed_stop(stop_request.reason)
            self._shapes.add(loaded.shape)
            lr = schedule.learning_rate(self._config, step, self._order.steps_per_epoch)
            with stop_request.exiting_on_sigterm() if will_compile else nullcontext():
                launched = self._launch(step, loaded, lr)
            timer.count_step()
            # Read the previous step's losses only now, while the device is busy with this step.
            if running:
                self._record(running, timer)
            counted = report.step(wait=False)
            self._timing.add(step + 1, loaded.shape, time.monotonic() - started, counted, overlapped=bool(running))
            running = launched
            if counted.compiles:
                self._programs.store()
            if self._profiler:
                self._profiler.after_step(compiled=counted.compiles > 0)

            is_due = time.monotonic() - self._saved_at > 60 * self._config.checkpoint.every_minutes
            asked = self._run.save_requested or self._progress.stop_requested or self._callbacks.failure is not None
            if any(self._hosts.most(is_due, asked, stop_request.reason)) or step + 1 == end:
                self._record(running, timer)
                running = None
                self._save()
                if (stop := self._agreed_stop(stop_request.reason)) or self._progress.stop_requested:
                    return stop
            if counted.compiles:  # Keep the compile time out of the next steps' throughput.
                timer = StepTimer()
        return Stop.NO

    def _batches(self, steps: range) -> Generator[list[Padded], None, None]:
        config, device, data = self._config, self._device, self._data
        if (workers := config.data.workers) is None:
            workers = default_workers(device.chips // self._hosts.count) if device.is_accelerator else 0
        augment = data.augmenter(config, self._order.steps_per_epoch, self._total_steps, self._step.result.most_objects)
        slots = data.slot_counts(config)
        make = BatchMaker(data.read, augment, config.train.seed, slots, data.blank, config.data.skip_bad_images)
        return load_batches(make, data.examples, self._order, steps, host_positions(config, device), workers)

    def _load(self, batches: Iterator[list[Padded]]) -> _Loaded | None:
        """Return the next batch, or None if any host failed to load its part."""
        started, parts = time.monotonic(), []
        try:
            with waiting_for("the loader", _LOADER_SECONDS):
                parts = self._within_queries(next(batches))
        except Exception as error:  # A Dataset may raise anything. The steps so far are saved first.
            self._callbacks.failure = self._callbacks.failure or error
        waiting = time.monotonic() - started
        failed, slots = self._hosts.most(not parts, max((each.valid.shape[1] for _, each in parts), default=0))
        if failed:
            return None
        if slots > self._max_slots:
            self._max_slots = slots
            logger.warning(
                f"An image has more objects than the first pass over the data found. Its step needs {slots} object "
                "slots, and so compiles again. Set data.object_slots to avoid that."
            )
        return _Loaded(parts, slots, waiting)

    def _within_queries(self, parts: list[Padded]) -> list[Padded]:
        """Refuse a batch in which a transform has given an image more objects than a DETR has queries."""
        limit = self._step.result.most_objects if self._data.transforms else None
        if limit and (objects := max(int(each.valid.sum(1).max()) for _, each in parts)) > limit:
            raise InputError(
                f"A transform gave an image {objects} objects, and the model can learn only {limit}, one for each "
                "query. Raise model.options.architecture.num_queries, or let the transform drop objects."
            )
        return parts

    def _launch(self, step: int, loaded: _Loaded, lr: float) -> _Launched:
        self._device.seed(int(np.random.SeedSequence([self._config.train.seed, step]).generate_state(1)[0]))
        outcomes = [
            self._step(images, with_slots(targets, loaded.slots), lr, last=number == len(loaded.parts))
            for number, (images, targets) in enumerate(loaded.parts, 1)
        ]
        return _Launched(step + 1, lr, outcomes, loaded.waiting)

    def _record(self, launched: _Launched, timer: StepTimer) -> None:
        values = zip(*(each.losses.cpu().tolist() for each in launched.outcomes), strict=True)
        losses = {name: sum(each) / len(each) for name, each in zip(self._step.loss_names, values, strict=True)}
        norm = launched.outcomes[-1].gradient_norm.cpu().item()
        seconds = timer.seconds()
        result = StepResult(launched.number, launched.lr, losses, norm, seconds, min(launched.waiting, seconds))
        count_step(self._progress, result, self._total_steps)
        self._callbacks.each(lambda each: each.on_step(self._run, result))

    def _save(self) -> None:
        if self._progress.step == self._saved_step:
            return
        if self._profiler:
            self._profiler.interrupt()
        self._progress.callbacks |= self._callbacks.each(saved_state)
        folder = self._hosts.on_first(lambda: self._outputs.save(self._step))
        self._saved_at, self._saved_step, self._run.save_requested = time.monotonic(), self._progress.step, False
        self._callbacks.each(lambda each: each.on_checkpoint(self._run, folder))

    def _validate(self) -> dict[str, float]:
        data, settings = self._data, self._config.data
        detections = detect(self._predictor, data.val, self._hosts, data.images, settings.skip_bad_images)
        floor = self._step.result.score_threshold
        scores = self._hosts.on_first(lambda: self._outputs.score(detections, self._max_detections, floor))
        self._callbacks.each(lambda each: each.on_evaluation(self._run, scores))
        return scores
