"""Compare what several models found in the same images. The first model is the baseline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_detection.core.specs import Task
from tpu_detection.evaluation.comparison.bootstrap import draw_counts, interval, mean_over_classes, resampled_ap
from tpu_detection.evaluation.comparison.matches import class_matches
from tpu_detection.evaluation.mistakes import ImageMistakes, find_mistakes
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.process.progress import progress_bar

_CHANGED_IMAGES = 4
_ROUNDING = 1e-9

Row = dict[str, dict[str, Any]]
"""Maps a model's name to its `value` of one metric, and but for the baseline, `difference`, `interval` and `clear`."""
ImagePair = tuple[ImageMistakes, ImageMistakes]
"""The mistakes in one image of the baseline and of another model."""


def compare_scores(outcomes: Mapping[str, Outcome], max_detections: int | None = None) -> dict[str, Any]:
    """Return a `Row` for each metric under "scores", and for each class's AP under "classes".

    The outcomes must have the same classes, and the same images in the same order.
    """
    baseline, truth = next((name, outcome.truth) for name, outcome in outcomes.items())
    counts = draw_counts(len(truth.records))
    labels = [[each.label for each in record.annotations if not each.crowd] for record in truth.records]
    objects, images = (Counter(label for own in labels for label in kind(own)) for kind in (list, set))
    classes: dict[str, dict[str, Any]] = {
        name: {"objects": objects[label], "images": images[label]}
        for label, name in enumerate(truth.classes, 1)
        if objects[label]
    }
    scores: dict[str, Row] = {}
    for task, resampled in _resample(outcomes, counts, max_detections).items():
        # Keypoints and masks may be labelled in fewer images than boxes are.
        scored = resampled[next(iter(resampled))].images
        by_class = {name: each.ap for name, each in resampled.items()}
        for key, aps in (("ap", by_class), ("ap50", {name: each.ap50 for name, each in resampled.items()})):
            overall = {name: mean_over_classes(ap) for name, ap in aps.items()}
            scores[f"{task}_{key}"] = _row(overall, baseline, list(scored.values()))
        for label, name in enumerate(truth.classes, 1):
            if name in classes:
                own = {model: ap[label - 1] for model, ap in by_class.items()}
                classes[name][f"{task}_ap"] = _row(own, baseline, [scored.get(label, set())])
    return {"scores": scores, "classes": classes}


@dataclass(frozen=True)
class _Resampled:
    ap: np.ndarray
    """[classes, 1 + resamples], like `ap50`."""
    ap50: np.ndarray
    images: dict[int, set[int]]
    """The images that have scored objects of each label."""


def _resample(
    outcomes: Mapping[str, Outcome], counts: np.ndarray, max_detections: int | None
) -> dict[Task, dict[str, _Resampled]]:
    results: dict[Task, dict[str, _Resampled]] = {}
    jobs = [(task, name, outcome) for name, outcome in outcomes.items() for task in outcome.tasks]
    with progress_bar("Resampling", len(jobs), "score", leave=False, delay=2) as bar:
        for task, name, outcome in jobs:
            matches = class_matches(outcome, task, max_detections)
            ap = resampled_ap(matches, len(outcome.truth.classes), counts)
            images = {label: set(own.objects.tolist()) for label, own in matches.items()}
            results.setdefault(task, {})[name] = _Resampled(ap.mean(axis=0), ap[0].copy(), images)
            bar.update()
    return results


def _row(values: Mapping[str, np.ndarray], baseline: str, images: Sequence[set[int]]) -> Row:
    """Describe one metric. Each model's values are that on the images themselves, and then those of the resamples."""
    row: Row = {name: {"value": float(own[0])} for name, own in values.items() if not np.isnan(own[0])}
    for name in row.keys() - {baseline} if baseline in row else ():
        differences = values[name] - values[baseline]
        ends = interval(differences[1:], images)
        is_clear = ends is not None and (ends[0] > _ROUNDING or ends[1] < -_ROUNDING)
        row[name] |= {"difference": float(differences[0]), "interval": ends and list(ends), "clear": is_clear}
    return row


@dataclass(frozen=True)
class Changes:
    """The images in which one model makes fewer or more mistakes than the baseline, with the largest change first."""

    better: Sequence[ImagePair]
    worse: Sequence[ImagePair]

    def largest(self) -> dict[str, Sequence[ImagePair]]:
        return {"better": self.better[:_CHANGED_IMAGES], "worse": self.worse[:_CHANGED_IMAGES]}

    def summary(self) -> dict[str, Any]:
        """Return the numbers of images that changed, and the mistakes in those that changed most, as plain data."""
        most = {
            {"better": "most_improved", "worse": "most_worsened"}[side]: [
                {"image": str(before.record.path), "baseline_mistakes": before.total, "mistakes": after.total}
                for before, after in pairs
            ]
            for side, pairs in self.largest().items()
        }
        return {"better": len(self.better), "worse": len(self.worse), **most}


def changed_images(outcomes: Mapping[str, Outcome]) -> tuple[dict[str, float | None], dict[str, Changes]]:
    """Return each model's score threshold with the best F1, and how its mistakes there differ from the baseline's."""
    thresholds, images = {}, {}
    for name, outcome in outcomes.items():
        mistakes = find_mistakes(outcome.truth, outcome.detections)
        by_id = {image.record.image_id: image for image in mistakes.images}
        thresholds[name], images[name] = mistakes.threshold, [by_id[each.image_id] for each in outcome.truth.records]
    baseline, changes = images.pop(next(iter(outcomes))), {}
    for name, own in images.items():
        pairs = sorted(zip(baseline, own, strict=True), key=_change)
        better = [pair for pair in pairs if _change(pair)[0] < 0]
        changes[name] = Changes(better, [pair for pair in reversed(pairs) if _change(pair)[0] > 0])
    return thresholds, changes


def _change(pair: ImagePair) -> tuple[int, float]:
    """Return how much worse the image has become: in mistakes, and then in the fit of the correct boxes."""
    before, after = pair
    return after.total - before.total, before.mean_iou - after.mean_iou
