"""`evaluate --results`: score a results file against annotations, with no model and no images."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

from tpu_detection.core.records import Split
from tpu_detection.core.storage import Location
from tpu_detection.data.dataset import DataSet, read_dataset
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.saved_split import SPLIT_FILE, SavedSplit, named_split, validation_split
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
    truth = _default_split(dataset, Path(results).parent) if split is None else named_split(dataset, split)
    for problem in dataset.problems:
        logger.warning("%s", problem)

    objects = (each for record in truth.records for each in record.annotations)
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

    detections = file.detections(truth)
    logger.info(f"Scoring {len(truth.records)} images.")
    if passed_over := sum(bool(each.annotations) and not detections[each.image_id] for each in truth.records):
        logger.warning(
            f"{passed_over} of {len(truth.records)} images have objects but no detections, and count as "
            "missed. If the results cover only a part of the set, give annotations for that part alone."
        )
    return score(truth, detections, tasks, max_detections).summary


def _default_split(dataset: DataSet, folder: Path) -> Split:
    """The results in a run folder cover only the images that the run held out."""
    return validation_split(dataset, SavedSplit.read(Location.of(folder)) if (folder / SPLIT_FILE).is_file() else None)


def table(summary: Mapping[str, float]) -> str:
    """The metrics for people to read, a task to a line."""
    rows = [["", *_COLUMNS.values()]]
    for task in [key.removesuffix("_ap") for key in summary if key.endswith("_ap")]:
        values = [summary.get(f"{task}_{column}") for column in _COLUMNS]
        rows.append([task, *("-" if value is None else f"{value:.1f}" for value in values)])
    return "\n".join(f"{name:<8}" + "".join(f"{cell:>8}" for cell in cells) for name, *cells in rows)
