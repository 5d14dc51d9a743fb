"""Summarise a data set and its problems as JSON values."""

from collections import Counter
from typing import Any

import numpy as np

from tpu_detection.core.records import Split
from tpu_detection.data.dataset import DataSet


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
                "message": str(problem),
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
