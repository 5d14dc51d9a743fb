"""Summarise a data set for `check-data`, as JSON and as text."""

from collections import Counter
from typing import Any

import numpy as np

from tpu_detection.core.records import Split
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.reading.problems import printable
from tpu_detection.wording import counted


def summarise(dataset: DataSet) -> dict[str, Any]:
    first = next(iter(dataset.splits.values()), None)
    return {
        "version": 1,
        "path": str(dataset.path),
        "ok": not any(problem.fatal for problem in dataset.problems),
        "format": dataset.format,
        "has_masks": dataset.has_masks,
        "keypoints": list(first.keypoints.names) if first and first.keypoints else [],
        "classes": list(first.classes) if first else [],
        "splits": {name: _split(split) for name, split in dataset.splits.items()},
        "entries": vars(dataset.entries) | {"dropped": dict(dataset.entries.dropped)},
        "problems": [
            {
                "severity": "error" if problem.fatal else "warning",
                "cause": problem.cause,
                "remedy": problem.remedy,
                "count": len(problem.places),
                "places": [place._asdict() | {"file": str(place.file)} for place in problem.places],
            }
            for problem in dataset.problems
        ],
    }


def _split(split: Split) -> dict[str, Any]:
    counts = [len(record.annotations) for record in split.records]
    labels = Counter(item.label for record in split.records for item in record.annotations)
    return {
        "images": len(counts),
        "background_images": counts.count(0),
        "objects": sum(counts),
        "crowds": sum(item.crowd for record in split.records for item in record.annotations),
        "objects_per_image": {"min": min(counts), "median": float(np.median(counts)), "max": max(counts)},
        "objects_per_class": {name: labels[label] for label, name in enumerate(split.classes, 1)},
    }


def describe(dataset: DataSet) -> str:
    summary = summarise(dataset)
    splits = summary["splits"]
    blocks = []
    if splits:
        kinds = ["boxes", "masks"] if dataset.has_masks else ["boxes"]
        if dataset.has_keypoints:
            kinds.append(counted(len(summary["keypoints"]), "keypoint"))
        blocks.append(f"Format: {dataset.format}\nLabels: {', '.join(kinds)}")
        header = ["split", "images", "background", "objects", "crowds", "objects an image: min / median / max"]
        blocks.append(_table([header, *(_split_row(name, split) for name, split in splits.items())]))
        rows = [
            [printable(name), *(f"{split['objects_per_class'][name]:,}" for split in splits.values())]
            for name in summary["classes"]
        ]
        blocks.append(_table([["class", *splits], *rows]))
        if dropped := (entries := dataset.entries).dropped.total():
            blocks.append(f"Of {entries.seen:,} labels, {entries.read:,} were read and {dropped:,} dropped.")
    blocks += [f"{'Error' if problem.fatal else 'Warning'}: {problem}" for problem in dataset.problems]
    blocks.append("Ready to train." if summary["ok"] else "Not ready to train: fix the errors above.")
    return "\n\n".join(blocks)


def _split_row(name: str, split: dict[str, Any]) -> list[str]:
    counts = (f"{split[key]:,}" for key in ("images", "background_images", "objects", "crowds"))
    return [name, *counts, " / ".join(f"{value:g}" for value in split["objects_per_image"].values())]


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
