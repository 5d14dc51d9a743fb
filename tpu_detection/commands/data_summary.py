"""Turn the result of `check_data` into text."""

from typing import Any

from tpu_detection.data.reading.problems import printable
from tpu_detection.wording import counted


def describe(summary: dict[str, Any]) -> str:
    splits = summary["splits"]
    blocks = []
    if splits:
        kinds = ["boxes", "masks"] if summary["has_masks"] else ["boxes"]
        if summary["keypoints"]:
            kinds.append(counted(len(summary["keypoints"]), "keypoint"))
        blocks.append(f"Format: {summary['format']}\nLabels: {', '.join(kinds)}")
        header = ["split", "images", "background", "objects", "crowds", "objects an image: min / median / max"]
        blocks.append(_table([header, *(_split_row(name, split) for name, split in splits.items())]))
        rows = [
            [printable(name), *(f"{split['objects_per_class'][name]:,}" for split in splits.values())]
            for name in summary["classes"]
        ]
        blocks.append(_table([["class", *splits], *rows]))
        if dropped := sum((entries := summary["entries"])["dropped"].values()):
            blocks.append(f"Of {entries['seen']:,} labels, {entries['read']:,} were read and {dropped:,} dropped.")
    blocks += [f"{problem['severity'].capitalize()}: {problem['message']}" for problem in summary["problems"]]
    blocks.append("Ready to train." if summary["ok"] else "Not ready to train: fix the errors above.")
    return "\n\n".join(blocks)


def _split_row(name: str, split: dict[str, Any]) -> list[str]:
    counts = (f"{split[key]:,}" for key in ("images", "background_images", "objects", "crowds"))
    return [name, *counts, " / ".join(f"{value:g}" for value in split["objects_per_image"].values())]


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
