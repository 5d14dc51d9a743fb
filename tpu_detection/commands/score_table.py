"""Format scores as text."""

from collections.abc import Mapping

_COLUMNS = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "small",
    "ap_medium": "medium",
    "ap_large": "large",
    "ar": "AR",
}


def table(summary: Mapping[str, float]) -> str:
    """Format the metrics as a table, with a line for each task."""
    rows = [["", *_COLUMNS.values()]]
    for task in [key.removesuffix("_ap") for key in summary if key.endswith("_ap")]:
        values = [summary.get(f"{task}_{column}") for column in _COLUMNS]
        rows.append([task, *("-" if value is None else f"{value:.1f}" for value in values)])
    return "\n".join(f"{name:<8}" + "".join(f"{cell:>8}" for cell in cells) for name, *cells in rows)
