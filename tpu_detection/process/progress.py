"""Progress bars."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: int | None, unit: str, **options: Any) -> tqdm:
    # In a log file every update stays, so make few.
    interval = 0.5 if sys.stderr.isatty() or "ipykernel" in sys.modules else 20
    return tqdm(desc=description, total=total, unit=unit, mininterval=interval, maxinterval=60, **options)
