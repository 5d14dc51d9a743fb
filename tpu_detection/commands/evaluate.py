"""`tpu-detection evaluate`: score a model or a results file, and print the metrics."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tpu_detection.commands.score_table import table
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import score
from tpu_detection.inference.results_outcome import results_outcome

_FOR_A_CHECKPOINT = {
    "save_results": "--save-results writes the detections of a --checkpoint",
    "tile": "--tile sets how a --checkpoint detects",
    "pixel_range": "--pixel-range sets how a --checkpoint reads images",
}


def run(*, checkpoint: str, results: Path | None, as_json: bool, **arguments: Any) -> int:
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        if results is None:
            from tpu_detection.inference.evaluate import evaluate

            metrics = evaluate(checkpoint, **arguments)
        elif misplaced := [text for name, text in _FOR_A_CHECKPOINT.items() if arguments[name]]:
            raise InputError(f"{misplaced[0]}. Leave it out with --results.")
        else:
            shared = {name: arguments[name] for name in ("data", "split", "options")}
            outcome = results_outcome(results, **shared)
            metrics = score(outcome.truth, outcome.detections, outcome.tasks, arguments["max_detections"]).summary
    print(json.dumps(metrics) if as_json else table(metrics))
    return 0
