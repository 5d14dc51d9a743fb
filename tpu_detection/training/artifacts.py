"""Write a run's checkpoints, log and results. On a slice, only the first host does so."""

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tpu_detection.core.log_rows import EvaluationRow, LogRow, parse_row
from tpu_detection.core.scale import Scale
from tpu_detection.data.pixels.images import load_image
from tpu_detection.data.splitting.saved_split import SPLIT_FILE
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.evaluation.assessment import Evaluation, assess
from tpu_detection.evaluation.label_errors.review import LabelReview, review_labels
from tpu_detection.evaluation.metrics import Detections, Scores, score
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.evaluation.report import Origin, Report
from tpu_detection.evaluation.results import write_results
from tpu_detection.inference.scoring.model_outcome import scored_tasks
from tpu_detection.runs import run_folder
from tpu_detection.runs.checkpoint import Manifest, Progress, Snapshot, snapshot_files
from tpu_detection.runs.checkpoint_store import BEST, best_step
from tpu_detection.runs.run_folder import RunFolder, RunRecord
from tpu_detection.training.monitors import diverged
from tpu_detection.training.step import UNAVERAGED, TrainStep
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)


class Outputs:
    def __init__(self, folder: RunFolder, record: RunRecord, data: TrainingData, progress: Progress) -> None:
        self._folder, self._record, self._data, self._progress = folder, record, data, progress
        self._latest: tuple[Outcome, Scores, Evaluation] | None = None
        self._report: Report | None = None
        self._reviews: list[LabelReview] = []
        self._label_list: str | None = None

    @property
    def outcome(self) -> Outcome | None:
        """Return the detections of the latest evaluation. Only the first host has them."""
        return self._latest[0] if self._latest else None

    def log(self, row: LogRow) -> None:
        stored = row.to_dict() | {"time": time.time()}
        self._progress.history.append(stored)
        self._folder.log(stored)
        if isinstance(row, EvaluationRow):  # RUN/best is looked up in the log's evaluations.
            self._folder.upload_logs()

    def save(self, step: TrainStep) -> str:
        """Write a checkpoint and return its folder."""
        number, data = self._progress.step, self._data
        manifest = Manifest(
            step=number,
            classes=data.train.classes,
            keypoints=data.keypoints,
            config=self._record.config,
            data_digest=self._record.data_digest,
            content_digest=self._record.content_digest,
            scale=Scale.of(((each.height, each.width) for each in data.examples), self._record.config.model.inputs),
        )
        weights, training = (
            _finite(each, number, step.constants) for each in (step.result.state_dict(), step.training_state())
        )
        files = snapshot_files(Snapshot(manifest, weights, training, self._progress), data.saved_split.history)
        files[SPLIT_FILE] = data.saved_split.to_json().encode()
        best = best_step(self._progress.history, data.task)
        return self._folder.save(manifest, files, self._record.config.checkpoint.keep, best).text

    def score(self, detections: Detections, limit: int, floor: float) -> dict[str, float]:
        """Score the validation images that have an entry in `detections`, and return the summary.

        The step's checkpoint gets the score thresholds that suit it. `floor` is the model's own threshold.
        """
        data = self._data
        split = replace(data.val, records=tuple(record for record in data.val.records if record.image_id in detections))
        outcome = Outcome(
            split, detections, scored_tasks(data.task), lambda record: load_image(record.path, data.images.ranges)
        )
        scores = score(split, detections, outcome.tasks, limit)
        evaluation = assess(outcome, scores, floor=floor)
        if evaluation.thresholds:
            self._folder.add_thresholds(self._progress.step, evaluation.thresholds)
        self._latest = outcome, scores, evaluation
        return scores.summary

    def finish(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Write the results, the report and metrics.json, and return what that holds."""
        assert self._latest is not None
        (outcome, _, evaluation), folder = self._latest, self._folder
        best = best_step(self._progress.history, self._data.task)
        folder.send_checkpoints(self._progress.step)
        with folder.writing(run_folder.RESULTS) as path:
            write_results(path, outcome.truth, outcome.detections)
        details = {key: value for key, value in evaluation.to_dict().items() if key not in evaluation}
        metrics = metrics | {"best_step": best} | details
        self._report = Report(*self._latest)
        self._write_report(metrics)
        folder.upload_logs()
        folder.prune(self._progress.step, self._record.config.checkpoint.keep, best)
        folder.finish(metrics)
        speed = f"{metrics['step_seconds']:.2f} s per step. " if metrics["step_seconds"] else ""
        counts = f"{counted(metrics['compiles'], 'compile')}, {counted(metrics['fallbacks'], 'fallback')}. "
        logger.info("%s%sOpen %s.", counts if metrics["compiles"] else "", speed, folder.location / run_folder.REPORT)
        if best != self._progress.step:
            link = folder.location / BEST
            logger.info("The final scores are the last step's. Step %d scored best, and loads as %s.", best, link)
        return metrics

    def add_label_errors(self, metrics: dict[str, Any], training: Outcome) -> None:
        """List the likely label errors of the finished run, and add them to its report."""
        assert self._latest is not None
        total, checked = len(self._data.train.records), len(training.truth.records)
        try:
            reviews = [
                review_labels("train", training, unchecked=total - checked),
                review_labels("val", self._latest[0]),
            ]
            self._reviews, self._label_list = reviews, self._folder.write_label_errors(reviews)
            self._write_report(metrics)
        except Exception as error:  # The pictures come from a Dataset, which may raise anything.
            logger.warning("The run has finished, but its likely label errors cannot be listed. %s", error)
            return
        if suspects := sum(len(each.suspects) for each in reviews):
            listed = self._folder.location / self._label_list
            images = counted(checked + len(reviews[1].split.records), "image")
            found = counted(suspects, "possible label error")
            logger.info("Checking %s gave %s. The report and %s have the likeliest first.", images, found, listed)

    def add_parent(self, metrics: dict[str, Any], parent: dict[str, Any] | None) -> dict[str, Any]:
        """Add the comparison with the parent to the report and the metrics of the finished run."""
        extended = metrics | {"parent": parent}
        try:
            self._write_report(extended)
            self._folder.finish(extended)
        except InputError as error:
            logger.warning("The run has finished, but the comparison with its parent cannot be stored. %s", error)
        if parent and parent.get("is_worse"):
            logger.warning("This run scores below its parent, %s.", parent["name"])
        return extended

    def _write_report(self, metrics: Mapping[str, Any]) -> None:
        assert self._report is not None
        origin = Origin(
            title=self._folder.location.title,
            history=[parse_row(row) for row in self._progress.history],
            best_step=metrics["best_step"],
            settings=self._record.config.shareable().to_yaml(),
            parent=metrics.get("parent"),
        )
        with self._folder.writing(run_folder.REPORT) as path:
            self._report.write(path, origin, self._reviews, self._label_list)


def _finite(state: Mapping[str, Tensor], step: int, constants: Collection[str]) -> dict[str, Tensor]:
    """Copy the state to the host, or raise if it is not finite: saving it would prune the good checkpoints."""
    copies = {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in state.items()}
    for key, value in copies.items():
        if key.removeprefix(UNAVERAGED) not in constants and not torch.isfinite(value).all():
            raise diverged(step, f"{key} is no longer finite")
    return copies
