"""Put the result of `compare` into words and table rows, which the terminal and the page share."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_detection.evaluation.comparison.bootstrap import LEAST_IMAGES
from tpu_detection.evaluation.comparison.differences import Row
from tpu_detection.wording import counted

_NAMED_CLASSES = 5


def metric_title(key: str) -> str:
    """Turn "box_ap50" into "box AP50"."""
    task, _, metric = key.partition("_")
    return f"{task} {metric.upper()}"


def class_rows(result: Mapping[str, Any], key: str) -> dict[str, Row]:
    """Return each class's row for a metric such as "box_ap". One class alone would only repeat the overall row."""
    rows = {name: each[key] for name, each in result["classes"].items() if each.get(key)}
    return rows if len(rows) > 1 else {}


def signed(value: float) -> str:
    return f"{value:+.1f}" if round(value, 1) else "0.0"


def interval_text(cell: Mapping[str, Any]) -> str:
    return " to ".join(map(signed, cell["interval"])) if cell["interval"] else "too few images"


def setting_text(values: Mapping[str, Any], model: str) -> str:
    """Show a model's value of a setting as in a config file, or a dash if it is not known."""
    if model not in values:
        return "-"
    return value if isinstance(value := values[model], str) else json.dumps(value, ensure_ascii=False)


def verdicts(result: Mapping[str, Any]) -> list[str]:
    """Say, for each model and task, whether the model is clearly better or worse than the baseline."""
    baseline, *others = result["models"]
    sentences = []
    for model in others:
        for key, row in result["scores"].items():
            if key.endswith("_ap") and "difference" in row.get(model, {}):
                sentences.append(_overall(row[model], model, baseline, metric_title(key)))
                sentences[-1] += _by_class(class_rows(result, key), model)
    return sentences


def caveats(result: Mapping[str, Any]) -> list[str]:
    """Say what the intervals mean, and what was left out."""
    percent = round(100 * result["confidence"])
    notes = [
        f"A difference is clear if its {percent}% interval excludes 0. The interval covers the choice of images, and "
        "not the training seed: two runs with the same settings can differ clearly too."
    ]
    cells = [cell for key in result["scores"] for row in class_rows(result, key).values() for cell in row.values()]
    if any(cell.get("interval") for cell in cells):
        notes.append(f"Of the classes that do not really differ, about {100 - percent}% look clear by chance.")
    if any(cell.get("interval", ()) is None for cell in cells):
        notes.append(f"A class needs objects in {LEAST_IMAGES} images for an interval.")
    if images := result["left_out"]["images"]:
        notes.append(
            f"This leaves out {counted(images, 'image')} that only some of the models can be scored on, as when "
            "another was trained on them."
        )
    if classes := result["left_out"]["classes"]:
        notes.append(f"This leaves out {_listed(classes)}, which some of the runs drop or rename with --classes.")
    for model, each in result["models"].items():
        if seen := each["trained_on"]:
            notes.append(f"{model} was trained on {seen:,} of these images, so its scores are too high for new ones.")
    return notes


def _overall(cell: Mapping[str, Any], model: str, baseline: str, metric: str) -> str:
    difference = signed(cell["difference"])
    if not cell["interval"]:
        return (
            f"{model} differs from {baseline} by {difference} {metric}. Fewer than {LEAST_IMAGES} images have objects, "
            "which is too few to tell whether that is chance."
        )
    figures = f"{difference} ({interval_text(cell)})"
    if not cell["clear"]:
        return f"{model} is not clearly different from {baseline} in {metric}: {figures}."
    return f"{model} is clearly {direction(cell)} than {baseline} in {metric}: {figures}."


def direction(cell: Mapping[str, Any]) -> str:
    """Return "better" or "worse" for a clear difference, and nothing for any other."""
    return "" if not cell.get("clear") else "better" if cell["interval"][0] > 0 else "worse"


def _by_class(rows: Mapping[str, Row], model: str) -> str:
    cells = {name: row[model] for name, row in rows.items() if direction(row.get(model, {}))}
    largest_first = sorted(cells, key=lambda name: -abs(cells[name]["difference"]))
    sides = {side: [name for name in largest_first if direction(cells[name]) == side] for side in ("better", "worse")}
    return "".join(f" It is clearly {side} on {_listed(names)}." for side, names in sides.items() if names)


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _NAMED_CLASSES
    return ", ".join(names[:_NAMED_CLASSES]) + (f" and {counted(rest, 'more class', 'more classes')}" * (rest > 0))
