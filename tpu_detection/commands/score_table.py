"""Format scores as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tpu_detection.commands.text_table import aligned
from tpu_detection.data.reading.problems import printable
from tpu_detection.evaluation.assessment import FEW_FOUND, SOURCES, weakest_first
from tpu_detection.evaluation.parent_verdict import parent_verdict
from tpu_detection.wording import counted

_MOST_CLASSES, _LONGEST_NAME = 30, 32

_COLUMNS = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "small",
    "ap_medium": "medium",
    "ap_large": "large",
    "ar": "AR",
}


def describe(metrics: Mapping[str, Any]) -> str:
    """Format what `evaluate --json` prints or metrics.json holds. That of an older run has only COCO's metrics."""
    parts = [table(metrics)]
    if "classes" in metrics:
        parts += [_class_table(metrics), "\n".join(_threshold_notes(metrics))]
    if parent := metrics.get("parent"):
        parts.append("\n".join(_parent_lines(parent)))
    return "\n\n".join(parts)


def table(summary: Mapping[str, float]) -> str:
    """Format the metrics as a table, with a line for each task."""
    rows = [["", *_COLUMNS.values()]]
    for task in [key.removesuffix("_ap") for key in summary if key.endswith("_ap")]:
        values = [summary.get(f"{task}_{column}") for column in _COLUMNS]
        rows.append([task, *("-" if value is None else f"{value:.1f}" for value in values)])
    return "\n".join(f"{name:<8}" + "".join(f"{cell:>8}" for cell in cells) for name, *cells in rows)


def _class_table(metrics: Mapping[str, Any]) -> str:
    """List the weakest classes first. Those with neither objects nor detections have nothing to show."""
    classes, aps = metrics["classes"], [key for key in metrics if key.endswith("_ap")]
    names = [name for name in weakest_first(classes) if classes[name]["objects"] or classes[name]["detections"]]

    def row(name: str, figures: Mapping[str, Any]) -> list[str]:
        threshold = figures["score_threshold"]
        return [
            name,
            f"{figures['objects']:,}",
            *("-" if figures[key] is None else f"{figures[key]:.1f}" for key in aps),
            "-" if threshold is None else f"{threshold:g}",
            *(_percent(figures[key]) for key in ("precision", "recall")),
        ]

    rows = [["class", "objects", *(key.replace("_ap", " AP") for key in aps), "threshold", "precision", "recall"]]
    rows += [row(_short(name), classes[name]) for name in names[:_MOST_CLASSES]]
    *lines, total = aligned([*rows, row("(all)", {**metrics, **metrics["overall"]})])
    if more := len(names[_MOST_CLASSES:]):
        lines.append(f"... and {counted(more, 'further class', 'further classes')}, which the JSON and the report list")
    return "\n".join([*lines, total])


def _threshold_notes(metrics: Mapping[str, Any]) -> Iterator[str]:
    source, single, target = metrics["threshold_source"], metrics["single_threshold"], metrics.get("target_precision")
    yield f"Precision and recall are {SOURCES[source]}."
    if single and single["detections"]:
        aim = "reaches the target" if target else "has the best F1"
        yield (
            f"As one threshold for all classes, {single['score_threshold']:g} {aim} on these images: precision "
            f"{_percent(single['precision'])}, recall {_percent(single['recall'])}."
        )
    elif target:
        yield f"No single threshold for all classes reaches a precision of {100 * target:g}%."
    if not target:
        return
    if unreached := [f"{_short(name)} (at most {_percent(most)})" for name, most in metrics["unreached"].items()]:
        yield f"These cannot reach {100 * target:g}%, and keep nothing: {_listed(unreached)}."
    if few := [_short(name) for name, row in metrics["classes"].items() if 0 < row["detections"] < FEW_FOUND]:
        yield f"These keep fewer than {FEW_FOUND} detections, so their precision is uncertain: {_listed(few)}."
    yield "Other images may give less. `predict --score-threshold` takes these thresholds as a --save-thresholds file."


def _parent_lines(parent: Mapping[str, Any]) -> list[str]:
    verdict = printable(parent_verdict(parent))
    if "scores" not in parent:
        return [verdict]
    keys = [key for key in parent["scores"] if key.endswith(("_ap", "_ap50"))]
    rows = [["", *(key.replace("_ap", " AP") for key in keys)]]
    for name, scores in {"this run": parent["own_scores"], "parent": parent["scores"]}.items():
        rows.append([name, *(f"{scores[key]:.1f}" for key in keys)])
    return [*aligned(rows), verdict, "`tpu-detection compare` tells whether such a difference is more than chance."]


def _short(name: str) -> str:
    """Escape a class name, and cut a long one in its middle, since similar names often differ at their end."""
    text, half = printable(name), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}...{text[2 - half :]}"


def _listed(items: Sequence[str]) -> str:
    more = len(items[_MOST_CLASSES:])
    return ", ".join(items[:_MOST_CLASSES]) + (f" and {more:,} more" if more else "")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
