"""`tpu-detection evaluate`: score a model or a results file, and print the metrics."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tpu_detection.commands.score_table import describe
from tpu_detection.inference.scoring.evaluate import evaluate


def run(*, checkpoint: str, results: Path | None, as_json: bool, **arguments: Any) -> int:
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        metrics = evaluate(results or checkpoint, is_results=results is not None, **arguments).to_dict()
    print(json.dumps(metrics) if as_json else describe(metrics))
    return 0
