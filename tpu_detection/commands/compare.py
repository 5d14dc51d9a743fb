"""`tpu-detection compare`: score several models on the same images, and print how they differ."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

from tpu_detection.commands.text_table import aligned
from tpu_detection.data.reading.problems import printable
from tpu_detection.evaluation.comparison import verdicts
from tpu_detection.evaluation.comparison.differences import Row
from tpu_detection.inference.scoring.compare import compare
from tpu_detection.wording import counted


def run(*, as_json: bool, **arguments: Any) -> int:
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        result = compare(**arguments)
    print(json.dumps(result) if as_json else _describe(result))
    return 0


def _describe(result: Mapping[str, Any]) -> str:
    models = list(result["models"])
    interval = f"{result['confidence']:.0%} interval"
    scores = [[counted(result["images"], "image"), models[0]]]
    scores[0] += [title for model in models[1:] for title in (model, "change", interval, "")]
    for key, row in result["scores"].items():
        scores.append([verdicts.metric_title(key), *_cells(row, models)])
        scores += [[f"  {name}", *_cells(own, models)] for name, own in verdicts.class_rows(result, key).items()]
    parts = [aligned(scores)]
    if settings := result["settings"]:
        rows = [[key, *(verdicts.setting_text(values, each) for each in models)] for key, values in settings.items()]
        parts.append(aligned([["Settings that differ", *models], *rows]))
    parts += [verdicts.verdicts(result), verdicts.caveats(result)]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts)


def _cells(row: Row, models: Sequence[str]) -> list[str]:
    cells = []
    for place, cell in enumerate(row.get(model, {}) for model in models):
        cells.append(f"{cell['value']:.1f}" if cell else "-")
        if "difference" in cell:
            cells += [verdicts.signed(cell["difference"]), verdicts.interval_text(cell), verdicts.direction(cell)]
        elif place:
            cells += [""] * 3
    return cells
