"""Read the predictions.json of `predict` as results to score. It names images by path, and classes by name."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from tpu_detection.core.class_names import matching_labels
from tpu_detection.core.records import Record, Split
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import xywh
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

_SCORING_THRESHOLD, _HIGH_THRESHOLD = 0.05, 0.2


class _Found(pydantic.BaseModel):
    label: Annotated[int, pydantic.Field(ge=1)]
    score: float
    box: tuple[float, float, float, float]
    mask: Any = None
    keypoints: list[tuple[float, float, float]] | None = None


class _Image(pydantic.BaseModel):
    path: str
    page: int = 0
    height: int
    width: int
    detections: list[_Found]


class _Content(pydantic.BaseModel):
    version: Literal[1]
    classes: list[str]
    images: list[_Image]
    score_threshold: float | None = None
    trained_on: dict[str, Any] | None = None


class PredictionsFile:
    @staticmethod
    def recognises(content: Any) -> bool:
        return isinstance(content, dict) and {"version", "classes", "images"} <= content.keys()

    def __init__(self, path: str | Path, content: Any) -> None:
        try:
            checked = _Content.model_validate(content)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}. Predict again.") from None
        if (threshold := checked.score_threshold or 0) > _SCORING_THRESHOLD:
            raise InputError(
                f"{path} lacks the detections that score under {threshold:g}, so its AP would be too low. Predict with "
                f"--score-threshold {_SCORING_THRESHOLD}, or score the model itself with --checkpoint."
            )
        self._path, self.classes, self._threshold = path, checked.classes, checked.score_threshold
        self.trained_on = checked.trained_on
        self._images = [each for each in checked.images if not each.page]

    def as_results(self) -> Iterator[dict[str, Any]]:
        """Yield the detections in COCO's results format. An image's id is its index in the file."""
        for place, image in enumerate(self._images):
            for each in image.detections:
                points = [value for point in each.keypoints or () for value in point]
                entry = {"image_id": place, "category_id": each.label, "score": each.score, "bbox": xywh(each.box)}
                yield entry | {"segmentation": each.mask, "keypoints": points}

    def match(self, split: Split, renaming: Mapping[str, str]) -> tuple[dict[int | str, Record], dict[int, int]]:
        """Map the file's images to the records of `split`, and the file's labels to its labels, where it has them."""
        by_name = defaultdict(list)
        for place, image in enumerate(self._images):
            by_name[Path(image.path).name].append(place)
        claims: dict[int | str, tuple[int, Record]] = {}
        for record in split.records:
            ranked = sorted(
                (_shared_path_length(self._images[at].path, record), at) for at in by_name[record.path.name]
            )
            if len(ranked) > 1 and ranked[-1][0] == ranked[-2][0]:
                raise InputError(f"{self._path} has several matches for {record.path}. Predict on the data set.")
            if ranked and ranked[-1][0] > claims.get(ranked[-1][1], (0, record))[0]:
                claims[ranked[-1][1]] = ranked[-1][0], record
        records = {place: record for place, (_, record) in claims.items()}
        if not records:
            raise InputError(
                f"{self._path} has none of the images to score, such as {split.records[0].path}. Name another --split."
            )
        covered = {record.image_id for record in records.values()}
        if absent := [record.path for record in split.records if record.image_id not in covered]:
            raise InputError(
                f"{self._path} lacks {len(absent)} of the {len(split.records)} images to score, such as {absent[0]}, "
                "whose objects would count as missed. Predict on all of them, or give labels for its images only."
            )
        for key, record in records.items():
            if ((image := self._images[int(key)]).height, image.width) != (record.height, record.width):
                raise InputError(f"{self._path}: {image.path} and {record.path} differ in size. Predict on the latter.")
        if others := len(self._images) - len(records):
            logger.info("Ignoring %s in %s that the data to score lacks.", counted(others, "image"), self._path)
        least = min((each.score for image in self._images for each in image.detections), default=0)
        if self._threshold is None and least > _HIGH_THRESHOLD:
            logger.warning(
                "%s has no score under %.2f. If it was made with a higher --score-threshold than %s, that lowers AP.",
                *(self._path, least, _SCORING_THRESHOLD),
            )
        labels = matching_labels([renaming.get(name, name) for name in self.classes], split.classes)
        if not labels:
            raise InputError(f"{self._path} and the data have no class name in common. Rename them with --classes.")
        return records, labels


def _shared_path_length(path: str, record: Record) -> int:
    """Return how many trailing parts the two paths share, counting the file's name."""
    ours, theirs = (Path(os.path.abspath(each)).parts[::-1] for each in (path, record.path))
    return sum(takewhile(bool, map(str.__eq__, ours, theirs)))
