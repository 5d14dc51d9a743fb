"""The training loop: steps, with checkpoints and evaluations between them."""

import logging
import time
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from tpu_detection.config import Config
from tpu_detection.core.padding import with_slots
from tpu_detection.core.progress import progress_bar
from tpu_detection.data.loading.augment import Augmenter
from tpu_detection.data.loading.batch_maker import BatchMaker, Padded
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.loader import default_workers, load_batches
from tpu_detection.data.training_data import TrainingData
from tpu_detection.inference.evaluate import detect, detection_limit
from tpu_detection.inference.predictor import Predictor
from tpu_detection.runs.checkpoint import Progress
from tpu_detection.runtime.audit import Audit, audit
from tpu_detection.runtime.batch_layout import host_positions, inference_batch
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.profiler import Profiler
from tpu_detection.runtime.program_cache import StoredPrograms
from tpu_detection.training import schedule
from tpu_detection.training.artifacts import Outputs
from tpu_detection.training.monitors import InputMonitor, LossMonitor, Pace, StepMonitor, StepResult
from tpu_detection.training.signals import Stop, StopRequest
from tpu_detection.training.step import Outcome, TrainStep

logger = logging.getLogger(__name__)


class _Launched(NamedTuple):
    """A step that the device may still be running."""

    number: int
    rate: float
    outcomes: list[Outcome]
    waiting: float
    shape: Hashable


class Trainer:
    """Every host has one, and all go through it in step. `outputs` is used on the first alone."""

    def __init__(
        self,
        config: Config,
        data: TrainingData,
        order: BatchOrder,
        step: TrainStep,
        device: Device,
        progress: Progress,
        outputs: Outputs,
        programs: StoredPrograms,
        profiler: Profiler | None,
    ) -> None:
        self._programs, self._profiler = programs, profiler
        self._config, self._data, self._order, self._step = config, data, order, step
        self._device, self._hosts, self._progress, self._outputs = device, device.hosts, progress, outputs
        self._total_steps = schedule.total_steps(config, order.steps_per_epoch)
        batch_size = inference_batch(config, device)
        self._predictor = Predictor.of(step.result, device, canvases=config.data.canvases, batch_size=batch_size)
        log = outputs.log if device.hosts.is_first else lambda row: None
        self._losses = LossMonitor(self._total_steps, config.train.batch_size, progress, log)
        self._timing, self._input = StepMonitor(), InputMonitor()
        self._slots = config.data.object_slots or 0
        self._saved_at = time.monotonic()

    def train(self, watch: StopRequest) -> tuple[Stop, dict[str, Any]]:
        """Why the run ended early, if it did, and its metrics so far."""
        progress, total, first = self._progress, self._total_steps, self._progress.step
        period = self._config.train.eval_every * self._order.steps_per_epoch
        stop, scores = Stop.NO, {}
        if self._device.name in ("tpu", "xla") and self._hosts.is_first:
            logger.info("The first step on each canvas compiles, which can take minutes.")
        bar = progress_bar("Training", total, "step", initial=first, disable=not self._hosts.is_first)
        with audit(lines=False) as report, self._device.reproducible(), bar, ExitStack() as stack:
            if self._profiler:
                stack.callback(self._profiler.close)
            batches = stack.enter_context(closing(self._batches(range(first, total))))
            # A checkpoint precedes its evaluation, so a run that resumes from one may still owe that.
            for end in (each for each in (*range(period, total, period), total) if each >= first):
                if progress.step < end:
                    with watch.deferring_signals():
                        stop = self._train_until(end, batches, watch, report, bar)
                    if stop and (stop, progress.step) != (Stop.OUT_OF_TIME, total):
                        break
                stop, scores = Stop.NO, self._validate()
                self._timing.check_fallbacks("Evaluation", report.step())
                self._programs.store()

        metrics = {
            "version": 1,
            **({} if stop else scores),
            "finished": not stop,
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
        if not stop:
            self._programs.discard()
        return stop, metrics if stop else self._hosts.on_first(lambda: self._outputs.finish(metrics))

    def _train_until(
        self, end: int, batches: Iterator[list[Padded]], watch: StopRequest, report: Audit, bar: tqdm
    ) -> Stop:
        """Always ends with a checkpoint."""
        steps, running = range(self._progress.step, end), None
        pace = Pace()
        for step in steps:
            started = time.monotonic()
            parts = next(batches)
            launched = self._launch(step, parts, waiting=time.monotonic() - started)
            pace.count_step()
            # Reading one step late leaves the device busy with this one meanwhile.
            if running:
                self._record(running, pace, bar)
            seconds = time.monotonic() - started
            counted = report.step(wait=False)
            self._timing.add(step + 1, launched.shape, seconds, counted, overlapped=running is not None)
            running = launched
            if counted.compiles:
                self._programs.store()
            if self._profiler:
                self._profiler.after_step(compiled=counted.compiles > 0)

            is_due = time.monotonic() - self._saved_at > 60 * self._config.checkpoint.every_minutes
            if any(self._hosts.most(is_due, watch.reason)) or step + 1 == end:
                self._record(running, pace, bar)
                running = None
                self._save()
                if stop := Stop(self._hosts.most(watch.reason)[0]):
                    return stop
            if counted.compiles:  # Or its minutes would weigh on the pace of the next steps.
                pace = Pace()
        return Stop.NO

    def _batches(self, steps: range) -> Generator[list[Padded], None, None]:
        flip_order = self._data.keypoints.flip_order if self._data.keypoints else None
        augment = Augmenter(self._config.augment, self._config.model.inputs, flip_order)
        config, device = self._config, self._device
        if (workers := config.data.workers) is None:
            workers = default_workers(device.chips // self._hosts.count) if device.name in ("tpu", "cuda") else 0
        make = BatchMaker(self._data.read, augment, config.train.seed, [self._slots])
        return load_batches(make, self._data.train.records, self._order, steps, host_positions(config, device), workers)

    def _launch(self, step: int, parts: Sequence[Padded], waiting: float) -> _Launched:
        (slots,) = self._hosts.most(max(targets.valid.shape[1] for _, targets in parts))
        if slots > self._slots:
            self._slots = slots
            logger.warning(
                f"An image came with more objects than any had when they were counted. Its step has {slots} slots, "
                "which compiles again. Set data.object_slots to avoid that."
            )
        rate = schedule.learning_rate(self._config, step, self._order.steps_per_epoch)
        self._device.seed(int(np.random.SeedSequence([self._config.train.seed, step]).generate_state(1)[0]))
        outcomes = [
            self._step(images, with_slots(targets, slots), rate, last=number == len(parts))
            for number, (images, targets) in enumerate(parts, 1)
        ]
        return _Launched(step + 1, rate, outcomes, waiting, (parts[0][0].pixels.shape, slots))

    def _record(self, launched: _Launched, pace: Pace, bar: tqdm) -> None:
        values = zip(*(each.losses.cpu().tolist() for each in launched.outcomes), strict=True)
        losses = {name: sum(each) / len(each) for name, each in zip(self._step.loss_names, values, strict=True)}
        norm = launched.outcomes[-1].gradient_norm.cpu().item()
        seconds = pace.seconds()
        result = StepResult(launched.number, launched.rate, losses, norm, seconds, min(launched.waiting, seconds))
        self._losses.add(result)
        self._input.add(result)
        bar.set_postfix_str(f"loss {sum(losses.values()):.3f}", refresh=False)
        bar.update()

    def _save(self) -> None:
        if self._profiler:
            self._profiler.interrupt()
        self._losses.flush()
        self._hosts.on_first(lambda: self._outputs.save(self._step))
        self._saved_at = time.monotonic()

    def _validate(self) -> dict[str, float]:
        model = self._step.model
        detections = detect(self._predictor, self._data.val, self._hosts, model.inputs.channels)
        return self._hosts.on_first(
            lambda: self._outputs.score(detections, detection_limit(model.outputs.max_detections))
        )
