"""What a run writes: its checkpoints, its log and its results. On a slice, only the first host does."""

import json
import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from tpu_detection.data.images import load_image
from tpu_detection.data.saved_split import SPLIT_FILE
from tpu_detection.data.training_data import TrainingData
from tpu_detection.evaluation.metrics import Detections, Scores, score
from tpu_detection.evaluation.report import write_report
from tpu_detection.evaluation.results import write_results
from tpu_detection.inference.evaluate import scored_tasks
from tpu_detection.runs import run_folder
from tpu_detection.runs.checkpoint import Manifest, Progress, Snapshot, snapshot_files, write_checkpoint
from tpu_detection.runs.checkpoint_store import checkpoint_at, prune
from tpu_detection.runs.run_folder import RunFolder, RunRecord
from tpu_detection.training.monitors import diverged
from tpu_detection.training.step import UNAVERAGED, TrainStep

logger = logging.getLogger(__name__)


def best_step(progress: Progress, task: str) -> int | None:
    """The evaluation with the highest AP of the model's own task. The later one wins a tie."""
    rows = [row for row in progress.history if row.get(f"{task}_ap") is not None]
    return max(rows, key=lambda row: (row[f"{task}_ap"], row["step"]))["step"] if rows else None


class Outputs:
    def __init__(self, folder: RunFolder, record: RunRecord, data: TrainingData, progress: Progress) -> None:
        self._folder, self._record, self._data, self._progress = folder, record, data, progress
        self._latest: tuple[Detections, Scores] | None = None

    def log(self, row: dict[str, Any]) -> None:
        row = row | {"time": time.time()}
        self._progress.history.append(row)
        self._folder.log(row)

    def save(self, step: TrainStep) -> None:
        number, data = self._progress.step, self._data
        manifest = Manifest(
            step=number,
            classes=data.train.classes,
            keypoints=data.keypoints,
            config=self._record.config,
            data_digest=self._record.data_digest,
            content_digest=self._record.content_digest,
        )
        weights, training = (
            _finite(each, number, step.constants) for each in (step.result.state_dict(), step.training_state())
        )
        files = snapshot_files(Snapshot(manifest, weights, training, self._progress))
        self._folder.confirm_lock()
        target = checkpoint_at(self._folder.location, number)
        write_checkpoint(target, manifest, files | {SPLIT_FILE: data.saved_split.to_json().encode()})
        self._folder.upload_logs()
        self._prune()

    def score(self, detections: Detections, limit: int) -> dict[str, float]:
        step, tasks = self._progress.step, scored_tasks(self._data.task)
        scores = score(self._data.val, detections, tasks, limit)
        self._latest = detections, scores
        self.log({"step": step, **scores.summary})
        parts = (f"{t} AP {scores.summary[f'{t}_ap']:.1f} (AP50 {scores.summary[f'{t}_ap50']:.1f})" for t in tasks)
        logger.info("Step %d: %s", step, ", ".join(parts))
        return scores.summary

    def finish(self, metrics: dict[str, Any]) -> dict[str, Any]:
        assert self._latest is not None
        (detections, scores), folder = self._latest, self._folder
        with folder.writing(run_folder.RESULTS) as path:
            write_results(path, self._data.val, detections)
        with folder.writing(run_folder.REPORT) as path:
            write_report(
                path,
                title=folder.location.name,
                split=self._data.val,
                detections=detections,
                scores=scores,
                history=self._progress.history,
                load_image=lambda record: load_image(record.path),
                settings=self._record.config.to_yaml(),
            )
        folder.upload_logs()
        self._prune()
        metrics = metrics | {"best_step": best_step(self._progress, self._data.task)}
        (folder.location / run_folder.METRICS).write((json.dumps(metrics, indent=2) + "\n").encode())
        pace = f"{metrics['step_seconds']:.2f} s a step. " if metrics["step_seconds"] else ""
        counts = f"{metrics['compiles']} compiles, {metrics['fallbacks']} fallbacks. "
        logger.info(
            "%s%sOpen %s.",
            counts if metrics["device"] in ("tpu", "xla") else "",
            pace,
            folder.location / run_folder.REPORT,
        )
        return metrics

    def _prune(self) -> None:
        best = best_step(self._progress, self._data.task)
        prune(self._folder.location, self._progress.step, self._record.config.checkpoint.keep, [best])


def _finite(state: Mapping[str, Tensor], step: int, constants: Collection[str]) -> dict[str, Tensor]:
    """A copy on the host. A checkpoint of a diverged run would push the sound ones out."""
    copies = {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in state.items()}
    for key, value in copies.items():
        if key.removeprefix(UNAVERAGED) not in constants and not torch.isfinite(value).all():
            raise diverged(step, f"{key} is no longer finite")
    return copies
