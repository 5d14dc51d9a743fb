"""`evaluate --results`: score a results file against annotations, with no model and no images."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.options import ReadOptions
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import COCO_MAX_DETECTIONS, Task, score
from tpu_detection.evaluation.results import ResultsFile

logger = logging.getLogger(__name__)

_COLUMNS = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "small",
    "ap_medium": "medium",
    "ap_large": "large",
    "ar": "AR",
}


def run(
    results: str | Path,
    data: str | Path,
    *,
    split: str | None,
    options: ReadOptions,
    max_detections: int = COCO_MAX_DETECTIONS,
) -> dict[str, float]:
    """The metrics of each task that both the file and the annotations have."""
    file = ResultsFile(results)
    if options.keypoints is None and file.has_keypoints:
        options = dataclasses.replace(options, keypoints=True)
    dataset = read_dataset(data, options=options, need_images=False)
    name = split or next(each for each in ("val", "test", *dataset.splits) if each in dataset.splits)
    if name not in dataset.splits:
        raise InputError(f"{data} has no split {name!r}. Choose from: {', '.join(dataset.splits)}.")
    for problem in dataset.problems:
        logger.warning("%s", problem)

    objects = (each for record in dataset.splits[name].records for each in record.annotations)
    tasks: list[Task] = ["box"]
    optional: dict[Task, tuple[bool, bool]] = {
        "mask": (file.has_masks, any(each.segmentation for each in objects)),
        "keypoint": (file.has_keypoints, dataset.has_keypoints),
    }
    for task, (predicted, labelled) in optional.items():
        if labelled and (predicted or file.is_empty):
            tasks.append(task)
        elif predicted:
            logger.warning(f"{results} has {task}s but {data} has none, so they are not scored.")

    detections = file.detections(dataset.splits[name])
    covered = sum(map(bool, detections.values()))
    logger.info(f"Scoring all {len(detections)} images of split {name!r}. {covered} of them have detections.")
    return score(dataset.splits[name], detections, tasks, max_detections).summary


def table(summary: Mapping[str, float]) -> str:
    """The metrics for people to read, a task to a line."""
    rows = [["", *_COLUMNS.values()]]
    for task in [key.removesuffix("_ap") for key in summary if key.endswith("_ap")]:
        values = [summary.get(f"{task}_{column}") for column in _COLUMNS]
        rows.append([task, *("-" if value is None else f"{value:.1f}" for value in values)])
    return "\n".join(f"{name:<8}" + "".join(f"{cell:>8}" for cell in cells) for name, *cells in rows)
