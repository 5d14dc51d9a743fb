"""One run: its steps, checkpoints, evaluations and outputs."""

import json
import logging
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tpu_detection.config import Config
from tpu_detection.data.augment import Augmenter
from tpu_detection.data.batching import BatchOrder, load_batches
from tpu_detection.data.images import load_image
from tpu_detection.engine import autoconfig, run_folder, schedule
from tpu_detection.engine.build import build_model
from tpu_detection.engine.checkpoint import Manifest, write_checkpoint
from tpu_detection.engine.evaluate import detect, detection_limit, scored_tasks
from tpu_detection.engine.held_out import SavedSplit
from tpu_detection.engine.monitor import LossMonitor, StepMonitor, diverged, progress_bar
from tpu_detection.engine.predictor import Predictor
from tpu_detection.engine.run_folder import RunFolder
from tpu_detection.engine.step import TrainStep
from tpu_detection.engine.training_data import TrainingData
from tpu_detection.evaluation.metrics import Detections, Scores, score
from tpu_detection.evaluation.report import write_report
from tpu_detection.evaluation.results import write_results
from tpu_detection.runtime.audit import Audit, audit
from tpu_detection.runtime.device import Device
from tpu_detection.structures import ImageBatch, Instances

logger = logging.getLogger(__name__)


class Run:
    """Building one checks the config against the data. It writes and compiles nothing."""

    def __init__(self, config: Config, data: TrainingData, device: Device, folder: RunFolder) -> None:
        self.data, self.device, self.folder = data, device, folder
        self.keypoints = data.train.keypoints if data.task == "keypoint" else None
        device.seed(config.train.seed)
        num_keypoints = len(self.keypoints.names) if self.keypoints else None
        self.model = model = build_model(config, autoconfig.count_classes(config, data), num_keypoints=num_keypoints)
        self.config = config = autoconfig.fit_to_data(config, model, data)

        for record in data.val.records:
            autoconfig.own_canvas(record, config, model)
        side = config.augment.large_scale_jitter
        canvases = [(side, side) if side else autoconfig.own_canvas(r, config, model) for r in data.train.records]
        self.order = BatchOrder(canvases, config.train.batch_size, config.train.seed)
        self.total_steps = schedule.total_steps(config, self.order.steps_per_epoch)
        self.saved_split = SavedSplit.of(data.train, data.val)

        self.step = TrainStep(model, device, **config.optimizer.model_dump(exclude={"lr"}))
        self.predictor = Predictor(model, device, canvases=config.data.canvases, batch_size=config.train.batch_size)
        self.losses = LossMonitor(self.total_steps, folder.log)
        self.timing = StepMonitor()

    def train(self) -> dict[str, Any]:
        self.folder.start(self.config, self.saved_split)
        logger.info("%s", self._summary())
        period = self.config.train.eval_every * self.order.steps_per_epoch
        with audit(lines=False) as report, progress_bar("Training", self.total_steps, "step") as bar:
            for start in range(0, self.total_steps, period):
                steps = range(start, min(start + period, self.total_steps))
                with closing(self._batches(steps)) as batches:
                    self._train_steps(steps, batches, report, bar)
                self._save(steps.stop)
                detections, scores = self._validate(steps.stop)
                self.timing.check_fallbacks("Evaluation", report.step())

        metrics = {
            "version": 1,
            **scores.summary,
            "compiles": report.compiles,
            "fallbacks": report.fallback_count,
            "step_seconds": self.timing.step_seconds,
            "steps": self.total_steps,
            "nonfinite_steps": self.losses.nonfinite_steps,
            "device": self.device.name,
            "precision": self.device.precision,
        }
        self._write_outputs(metrics, detections, scores)
        return metrics

    def _batches(self, steps: range) -> Generator[tuple[ImageBatch, Instances], None, None]:
        flip_order = self.keypoints.flip_order if self.keypoints else None
        transform = self.model.transform
        augment = Augmenter(self.config.augment, tuple(transform.min_size), transform.max_size, flip_order)
        return load_batches(self.data.load, augment, self.order, steps, self.config.data.object_slots or 0)

    def _train_steps(
        self, steps: range, batches: Iterator[tuple[ImageBatch, Instances]], report: Audit, bar: tqdm
    ) -> None:
        def record(step: int, rate: float, losses: Tensor) -> None:
            values = losses.cpu().tolist()
            self.losses.add(step + 1, rate, dict(zip(self.step.loss_names, values, strict=True)))
            bar.set_postfix_str(f"loss {sum(values):.3f}", refresh=False)
            bar.update()

        # Losses are read one step late, so that the host traces a step while the device runs the one before.
        previous = None
        for step in steps:
            started = time.perf_counter()
            images, targets = next(batches)
            rate = schedule.learning_rate(self.config, step, self.order.steps_per_epoch)
            losses = self.step(images, targets, rate)
            if previous:
                record(*previous)
            seconds, shape = time.perf_counter() - started, (images.pixels.shape, targets.valid.shape)
            self.timing.add(step + 1, shape, seconds, report.step(wait=False), overlapped=previous is not None)
            previous = step, rate, losses
        if previous:
            record(*previous)

    def _save(self, step: int) -> None:
        state = {key: value.cpu().contiguous() for key, value in self.model.state_dict().items()}
        for key, value in state.items():
            if not torch.isfinite(value).all():
                raise diverged(step, f"{key} is no longer finite")
        manifest = Manifest(step=step, classes=self.data.train.classes, keypoints=self.keypoints, config=self.config)
        write_checkpoint(self.folder.path, manifest, state, self.saved_split)

    def _validate(self, step: int) -> tuple[Detections, Scores]:
        detections = detect(self.predictor, self.data.val)
        tasks = scored_tasks(self.data.task)
        scores = score(self.data.val, detections, tasks, detection_limit(self.model))
        self.folder.log({"step": step, **scores.summary})
        parts = (f"{t} AP {scores.summary[f'{t}_ap']:.1f} (AP50 {scores.summary[f'{t}_ap50']:.1f})" for t in tasks)
        logger.info("Step %d: %s", step, ", ".join(parts))
        return detections, scores

    def _write_outputs(self, metrics: dict[str, Any], detections: Detections, scores: Scores) -> None:
        path = self.folder.path
        self.folder.write(run_folder.METRICS, json.dumps(metrics, indent=2) + "\n")
        write_results(path / run_folder.RESULTS, self.data.val, detections)
        write_report(
            path / run_folder.REPORT,
            title=path.resolve().name,
            split=self.data.val,
            detections=detections,
            scores=scores,
            history=self.folder.history,
            load_image=lambda record: load_image(record.path),
            settings=self.config.to_yaml(),
        )
        logger.info(
            "%d compiles, %d fallbacks, %.2f s a step. Open %s.",
            *(metrics["compiles"], metrics["fallbacks"], metrics["step_seconds"], path / run_folder.REPORT),
        )

    def _summary(self) -> str:
        config, model, classes = self.config, self.config.model, self.data.train.classes
        canvases = " and ".join(f"{height}x{width}" for height, width in self.order.groups)
        start = model.weights or model.weights_backbone or "scratch"
        epochs = self.total_steps / self.order.steps_per_epoch
        rows = {
            "Task": f"{self.data.task}: {' '.join(filter(None, [model.name, model.backbone]))}, from {start}",
            "Classes": f"{len(classes)}: {', '.join(classes[:10])}{', ...' if len(classes) > 10 else ''}",
            "Images": f"{len(self.data.train.records)} to train on, {len(self.data.val.records)} held out",
            "Canvas": f"{canvases} (height x width), {config.data.object_slots} object slots",
            "Batch": f"{config.train.batch_size}, on {self.device.name} in {self.device.precision}",
            "Schedule": f"{self.total_steps} steps ({epochs:.3g} epochs) at rate {config.optimizer.lr:g}, "
            f"{config.schedule.warmup_steps} of warm-up, {config.schedule.decay} decay",
            "Config": f"{self.folder.path / run_folder.CONFIG}, to edit and pass as --config",
        }
        return "\n".join(f"{name:<9} {text}" for name, text in rows.items())
