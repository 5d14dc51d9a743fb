"""Write a comparison of models as one HTML page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpu_detection.core.thresholds import DEFAULT_THRESHOLD
from tpu_detection.evaluation.comparison import verdicts
from tpu_detection.evaluation.comparison.differences import Changes, ImagePair
from tpu_detection.evaluation.outcome import Outcome
from tpu_detection.evaluation.pages import write_page
from tpu_detection.evaluation.pictures import MISTAKE_COLOURS, numbered_classes, picture_mistakes

COMPARISON_SIGNATURE = rb'<!doctype html>.{0,500}<meta name="generator" content="tpu-detection compare">'


def write_comparison(
    path: Path, result: Mapping[str, Any], outcomes: Mapping[str, Outcome], changes: Mapping[str, Changes]
) -> None:
    """Write the page for the `result` of `compare`."""
    baseline = next(iter(outcomes.values()))
    shown = {name: each.largest() for name, each in changes.items()}
    pictured = [image for sides in shown.values() for pairs in sides.values() for pair in pairs for image in pair]

    def pictures(pair: ImagePair, model: str) -> list:
        sides = zip(pair, (baseline, outcomes[model]), strict=True)
        return [picture_mistakes(image, own.truth, own.load_image, missed_too=True) for image, own in sides]

    write_page(
        path,
        "comparison.html",
        result=result,
        words=verdicts,
        changed={
            model: {side: [pictures(pair, model) for pair in pairs] for side, pairs in sides.items()}
            for model, sides in shown.items()
        },
        key=MISTAKE_COLOURS,
        numbered=numbered_classes(pictured, baseline.truth.classes),
        default_threshold=DEFAULT_THRESHOLD,
        reach=_reach(result),
    )


def _reach(result: Mapping[str, Any]) -> float:
    """Return how far from 0 the drawn intervals go, so that all share one scale."""
    rows = [row for key, own in result["scores"].items() for row in (own, *verdicts.class_rows(result, key).values())]
    cells = [cell for row in rows for cell in row.values() if cell.get("interval")]
    return max([1.0, *(abs(end) for cell in cells for end in (*cell["interval"], cell["difference"]))])
