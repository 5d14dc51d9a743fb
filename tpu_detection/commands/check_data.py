"""`tpu-detection check-data`: describe a data set, and list every problem in it."""

import json
import sys
from typing import Any

from tpu_detection.commands.data_summary import describe
from tpu_detection.training.check_data import check_data


def run(path: str, *, as_json: bool, **arguments: Any) -> int:
    """Print what the data set holds and all that is wrong with it. Return 1 if that would stop training."""
    summary = check_data(path, **arguments)
    report = json.dumps(summary, indent=2) if as_json else describe(summary)
    encoding = sys.stdout.encoding or "utf-8"  # The terminal may lack the letters of a class's name.
    print(report.encode(encoding, "backslashreplace").decode(encoding))
    return 0 if summary["ok"] else 1
