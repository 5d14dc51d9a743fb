"""Write the report on a model's detections as one HTML page, with no scripts and no other files."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tpu_detection.core.log_rows import EvaluationRow, LogRow, TrainingRow
from tpu_detection.core.records import Split
from tpu_detection.evaluation.assessment import FEW_FOUND, SOURCES, Evaluation, weakest_first
from tpu_detection.evaluation.charts import Chart, line_chart
from tpu_detection.evaluation.label_errors.review import BOX_COLOURS, LabelReview
from tpu_detection.evaluation.metrics import Scores
from tpu_detection.evaluation.mistakes import BACKGROUND, Mistakes, find_mistakes
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.evaluation.pages import write_page
from tpu_detection.evaluation.parent_verdict import parent_verdict
from tpu_detection.evaluation.pictures import MISTAKE_COLOURS, numbered_classes, picture_mistakes
from tpu_detection.evaluation.tally import THRESHOLDS

REPORT_SIGNATURE = rb"\s*<!doctype html>.*<p>Scored on "
_WORST_IMAGES = 8
_MATRIX_CLASSES = 20
_OTHER_CLASSES = -1
_RECALLS = np.linspace(0, 1, 101)
_CURVE_OVERLAPS = {"0.50": 0, "0.75": 5, "0.90": 8}


@dataclass(frozen=True)
class Origin:
    """What the report says of where the detections came from. Without a run there is only a title."""

    title: str
    history: Sequence[LogRow] = ()
    """The run's log."""
    best_step: int | None = None
    settings: str = ""
    """They are shown verbatim."""
    parent: Mapping[str, Any] | None = None
    """That entry of metrics.json."""


class Report:
    """This finds and draws the mistakes once, so that a run can cheaply write the page again with more on it.

    Mistakes are counted at the same thresholds as the evaluation's precision.
    """

    def __init__(self, outcome: Outcome, scores: Scores, evaluation: Evaluation) -> None:
        split, thresholds = outcome.truth, [row["score_threshold"] for row in evaluation.classes.values()]
        mistakes = find_mistakes(split, outcome.detections, thresholds)
        worst = mistakes.images[:_WORST_IMAGES]
        self._scores = scores
        self._values = {
            "split": split,
            "tasks": list(scores.precision),
            "summary": scores.summary,
            "evaluation": evaluation,
            "counted_at": SOURCES[evaluation.threshold_source],
            "few_found": FEW_FOUND,
            "recall_charts": [_recall_chart(task, curves) for task, curves in scores.precision.items()],
            "threshold_chart": _threshold_chart(mistakes, evaluation),
            "classes": _class_rows(evaluation, scores),
            "matrix": _matrix(split, mistakes.confusion),
            "worst": [picture_mistakes(image, split, outcome.load_image) for image in worst],
            "numbered": numbered_classes(worst, split.classes),
            "key": MISTAKE_COLOURS,
        }

    def write(
        self, path: str | Path, origin: Origin, reviews: Sequence[LabelReview] = (), label_list: str | None = None
    ) -> None:
        """Write the page, with the likely label errors of `reviews`. `label_list` names the CSV file that has them."""
        write_page(
            path,
            "report.html",
            title=origin.title,
            parent=origin.parent,
            parent_verdict=origin.parent and parent_verdict(origin.parent),
            training_charts=_training_charts(origin.history, self._scores, origin.best_step),
            settings=origin.settings,
            reviews=reviews,
            label_list=label_list,
            box_colours=BOX_COLOURS,
            **self._values,
        )


def _training_charts(history: Sequence[LogRow], scores: Scores, best_step: int | None) -> list[Chart | None]:
    steps = [row for row in history if isinstance(row, TrainingRow)]
    evaluations = [row for row in history if isinstance(row, EvaluationRow)]
    losses = {"total": [(row.step, row.loss) for row in steps]}
    for name, key in _loss_names(dict.fromkeys(key for row in steps for key in row.losses)).items():
        losses[name] = [(row.step, row.losses.get(key, math.nan)) for row in steps]
    keys = {f"{task} {name}": f"{task}_{name.lower()}" for task in scores.precision for name in ("AP", "AP50")}
    aps = {name: [(row.step, row.scores.get(key, math.nan)) for row in evaluations] for name, key in keys.items()}
    return [
        line_chart("Loss", "step", losses),
        line_chart("Validation AP", "step", aps, y_end=100, marker=best_step, marker_label=f"best: step {best_step}"),
        line_chart("Learning rate", "step", {"learning rate": [(row.step, row.lr) for row in steps]}),
    ]


def _loss_names(keys: Collection[str]) -> dict[str, str]:
    """Map each name in the legend to its loss. The prefix `loss_` is dropped unless two names would clash."""
    names = {key: key if (short := key.removeprefix("loss_")) in (*keys, "total") else short for key in keys}
    return {"total (part)" if name == "total" else name: key for key, name in names.items()}


def _recall_chart(task: str, curves: np.ndarray) -> Chart | None:
    labelled = curves[..., ~np.isnan(curves[0, 0])]
    if not labelled.size:
        return None
    overlap, precision = "OKS" if task == "keypoint" else "IoU", labelled.mean(axis=2)
    series = {f"{overlap} {name}": zip(_RECALLS, precision[i], strict=True) for name, i in _CURVE_OVERLAPS.items()}
    return line_chart(task.capitalize(), "recall", series, y_title="precision", y_end=1)


def _threshold_chart(mistakes: Mistakes, evaluation: Evaluation) -> Chart | None:
    if mistakes.threshold is None or evaluation.thresholds is None:
        return None
    curves = {"precision": mistakes.precision, "recall": mistakes.recall, "F1": mistakes.f1}
    series = {name: zip(THRESHOLDS, curve, strict=True) for name, curve in curves.items()}
    return line_chart("By threshold", "score threshold", series, x_end=1, y_end=1, marker=evaluation.thresholds.overall)


def _class_rows(evaluation: Evaluation, scores: Scores) -> list[dict]:
    """Return a table row for each class, with the lowest AP first and the classes without objects last."""
    curves = dict(zip(evaluation.classes, scores.precision["box"][0, ::2].T, strict=True))
    return [
        {
            "name": name,
            "curve": [point for point in zip(_RECALLS[::2], curves[name], strict=True) if not math.isnan(point[1])],
            **evaluation.classes[name],
        }
        for name in weakest_first(evaluation.classes)
    ]


def _matrix(split: Split, confusion: Counter[tuple[int, int]]) -> dict[str, Any]:
    """Build the confusion matrix. If there are many classes, those with the fewest mistakes share one row."""
    errors: Counter[int] = Counter()
    for (true, predicted), count in confusion.items():
        for label in {true, predicted} - {BACKGROUND}:
            errors[label] += count * (true != predicted)
    names = {label: split.classes[label - 1] for label, _ in sorted(errors.most_common(_MATRIX_CLASSES))}
    if grouped := len(errors) - len(names):
        names[_OTHER_CLASSES] = f"({grouped} more)"
    names[BACKGROUND] = "(nothing)"
    index = {label: i for i, label in enumerate(names)}
    counts = np.zeros((len(names), len(names)), int)
    for pair, count in confusion.items():
        counts[tuple(index[label if label in index else _OTHER_CLASSES] for label in pair)] += count
    return {"names": list(names.values()), "counts": counts.tolist(), "grouped": grouped}
