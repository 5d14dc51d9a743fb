"""Put a model's figures together: COCO's metrics, and each class's precision and recall at a score threshold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tpu_detection.core.class_names import told_apart
from tpu_detection.core.thresholds import DEFAULT_THRESHOLD, Thresholds
from tpu_detection.evaluation.metrics import Scores
from tpu_detection.evaluation.mistakes import tally_classes
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.evaluation.tally import Tally

FEW_FOUND = 10
"""If fewer objects of a class are found, its best threshold is mostly chance, and it takes the overall one."""
KEEPS_NOTHING = 1.0

Source = Literal["given", "stored", "default", "fitted", "target"]
SOURCES: dict[Source, str] = {
    "given": "at the score threshold that was given",
    "stored": "at the model's stored thresholds, which had the best F1 on its validation images",
    "default": "at the default score threshold, since none is stored",
    "fitted": "at the thresholds with the best F1 on these images",
    "target": "at the lowest thresholds that reach the target precision on these images",
}
"""Each completes the sentence "Precision and recall are ..."."""


@dataclass(eq=False, repr=False)
class Evaluation(dict[str, float]):
    """What `evaluate` returns: a dict of COCO's metrics, with the other figures as attributes.

    AP runs from 0 to 100, and precision, recall and F1 from 0 to 1. docs/evaluation.md explains each key.
    """

    threshold_source: Source
    """Where the thresholds come from at which `overall` and `classes` are counted."""
    overall: dict[str, Any]
    """The objects, detections, precision, recall and F1 of all classes together, each at its own threshold."""
    classes: dict[str, dict[str, Any]]
    """Each class's figures by its name, with its APs and its `score_threshold`."""
    thresholds: Thresholds | None
    """The thresholds that these images suggest: those with the best F1, or those that reach the target precision."""
    single_threshold: dict[str, Any] | None
    """The figures if every class took `thresholds.overall`."""
    target_precision: float | None = None
    unreached: dict[str, float] = field(default_factory=dict)
    """The highest precision of each class that cannot reach the target."""

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics and the attributes as plain data, as `evaluate --json` prints them."""
        details = asdict(self)
        if self.target_precision is None:
            del details["target_precision"], details["unreached"]
        return {**self, **details}


def assess(
    outcome: Outcome,
    scores: Scores,
    *,
    floor: float | None,
    chosen: Thresholds | None = None,
    source: Source = "fitted",
    target_precision: float | None = None,
) -> Evaluation:
    """Count the detections at the `chosen` thresholds, or else at those that the images themselves suggest.

    floor: the score under which the detector dropped its detections, or None if that is unknown. Nothing is known of
        lower thresholds, so none is suggested.
    """
    names, tallies = outcome.truth.classes, tally_classes(outcome.truth, outcome.detections)
    pooled, unreached = Tally.pooled(tallies), dict[str, float]()
    by_name = dict(zip(told_apart(dict(enumerate(names))).values(), tallies, strict=True))
    floor = _apparent_floor(pooled) if floor is None else floor
    suggested: Thresholds | None
    if target_precision is None:
        suggested = _best_f1(by_name, pooled, floor)
    else:
        suggested, unreached = _reaching(by_name, pooled, floor, target_precision)
    if (used := chosen or suggested) is None:
        used, source = Thresholds(max(DEFAULT_THRESHOLD, floor)), "default"

    limits = used.of_each(list(by_name))
    kept = [tally.above(limit) for tally, limit in zip(tallies, limits, strict=True)]
    rows = zip(by_name, _class_aps(scores, len(names)), limits, kept, strict=True)
    single = suggested and {"score_threshold": suggested.overall, **pooled.above(suggested.overall).figures()}
    evaluation = Evaluation(
        threshold_source=source,
        overall={"score_threshold": limits[0] if len(set(limits)) == 1 else None, **Tally.pooled(kept).figures()},
        classes={name: {**aps, "score_threshold": limit, **tally.figures()} for name, aps, limit, tally in rows},
        thresholds=suggested,
        single_threshold=single or None,
        target_precision=target_precision,
        unreached=unreached,
    )
    evaluation.update(scores.summary)
    return evaluation


def weakest_first(classes: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Order the names of `Evaluation.classes` by box AP. Those without objects come last."""
    return sorted(classes, key=lambda name: (classes[name]["box_ap"] is None, classes[name]["box_ap"] or 0))


def _class_aps(scores: Scores, count: int) -> Sequence[dict[str, float | None]]:
    columns = {}
    for task, curves in scores.precision.items():
        columns[f"{task}_ap"] = scores.class_ap(task).tolist()
        columns[f"{task}_ap50"] = (100 * curves[0].mean(axis=0)).tolist()
    return [{key: None if math.isnan(aps[at]) else aps[at] for key, aps in columns.items()} for at in range(count)]


def _apparent_floor(pooled: Tally) -> float:
    """Return the highest round threshold that would have kept all the detections."""
    lowest = min(pooled.right.min(initial=1), pooled.wrong.min(initial=1))
    return max(math.ceil(round(100 * max(lowest, 0), 6)) - 1, 0) / 100


def _best_f1(tallies: Mapping[str, Tally], pooled: Tally, floor: float) -> Thresholds | None:
    if (overall := pooled.best_f1(floor)) is None:
        return None
    own = {name: tally.best_f1(floor) for name, tally in tallies.items() if len(tally.right) >= FEW_FOUND}
    return Thresholds(overall, {name: own.get(name) or overall for name in tallies})


def _reaching(
    tallies: Mapping[str, Tally], pooled: Tally, floor: float, precision: float
) -> tuple[Thresholds, dict[str, float]]:
    """Return the thresholds for a precision, and the highest precision of each class that falls short of it.

    A class without objects shows nothing of its precision, and takes the overall threshold.
    """

    def or_nothing(threshold: float | None) -> float:
        return KEEPS_NOTHING if threshold is None else threshold

    overall = or_nothing(pooled.lowest_reaching(precision, floor)[0])
    own = {name: tally.lowest_reaching(precision, floor) for name, tally in tallies.items() if tally.objects}
    classes = {name: or_nothing(own[name][0]) if name in own else overall for name in tallies}
    unreached = {name: highest for name, (threshold, highest) in own.items() if threshold is None}
    return Thresholds(overall, classes), unreached
