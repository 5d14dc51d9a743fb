"""Find out which image and class each id of a results file means, since tools number them differently.

The data set's own ids are preferred. Another convention is used, with a warning, only if the boxes confirm it.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pycocotools import mask as coco_mask
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat

from tpu_detection.core.records import Record, Split
from tpu_detection.core.sampling import spread
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import xywh
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

ImageId = int | str
_SAMPLED_IMAGES, _BEST_PER_IMAGE = 500, 5
_FEW_HITS, _MANY_HITS = 0.1, 0.3
"""These are shares of the best detections that hit an object, that is, overlap it by an IoU of 0.5."""
_SURE_HITS, _SURE_SHARE = 5, 0.9
"""A weak model cannot explain this many hits if this share of them fits one mapping of ids to classes."""
_BOX_FORMATS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "[x1, y1, x2, y2]": lambda boxes, _: np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]),
    "[centre x, centre y, width, height]": lambda boxes, _: np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]]),
    "fractions of the image's sides": lambda boxes, sides: boxes * np.tile(sides, 2),
}
# Tools write an empty list for what they did not predict.
_EMPTY_IS_ABSENT = BeforeValidator(lambda value: None if value == [] else value)


class ResultEntry(BaseModel):
    image_id: ImageId
    category_id: int
    score: FiniteFloat
    bbox: Annotated[Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)] | None, _EMPTY_IS_ABSENT] = None
    keypoints: Annotated[list[FiniteFloat] | None, _EMPTY_IS_ABSENT] = None
    segmentation: Any = None


def match_ids(
    entries: Sequence[ResultEntry], split: Split, path: str | Path
) -> tuple[dict[ImageId, Record], dict[int, int]]:
    """Return the record of each image id and the label of each category id, by one rule for the whole file."""
    evidence = _Evidence(entries)
    records = _match_images({each.image_id for each in entries}, split, evidence, path)
    hits = evidence.hits(records)
    if evidence.count and hits.total() < _FEW_HITS * evidence.count:
        _explain_misses(evidence, records, path)
    return records, _match_categories(Counter(each.category_id for each in entries), split, hits, path)


class _Evidence:
    """The best few boxes of a sample of the images, on which each convention is tried."""

    def __init__(self, entries: Sequence[ResultEntry]) -> None:
        by_image = defaultdict(list)
        for each in entries:
            if each.bbox:
                by_image[each.image_id].append(each)
        sampled = spread(list(by_image.items()), _SAMPLED_IMAGES)
        self._best = {key: sorted(own, key=lambda each: -each.score)[:_BEST_PER_IMAGE] for key, own in sampled}
        self.count = sum(map(len, self._best.values()))

    def hits(self, records: Mapping[ImageId, Record], box_format: str | None = None) -> Counter[tuple[int, int]]:
        """Count how often a box of each category id lies on an object of each label."""
        hits: Counter[tuple[int, int]] = Counter()
        for key, own in self._best.items():
            if objects := (record := records[key]).annotations:
                boxes = np.array([each.bbox for each in own], float)
                if box_format:
                    boxes = _BOX_FORMATS[box_format](boxes, np.array([record.width, record.height]))
                truths = np.array([xywh(each.box) for each in objects], float)
                iou = coco_mask.iou(boxes, truths, [False] * len(objects))
                pairs = zip(own, iou.argmax(1), iou.max(1), strict=True)
                hits.update((each.category_id, objects[at].label) for each, at, overlap in pairs if overlap >= 0.5)
        return hits


def _image_conventions(split: Split) -> Iterator[tuple[str, bool, dict[str, Record]]]:
    """Yield each convention's name, whether it is accepted without evidence, and its map from id to record."""
    by_name = sorted(split.records, key=lambda record: record.path.name)
    yield "the image's id", True, {str(record.image_id): record for record in split.records}
    yield "the image's file name", True, {record.path.name: record for record in split.records}
    yield "the image's file name", True, {record.path.stem: record for record in split.records}
    for first in (0, 1):
        for order, records in (("the labels' order", split.records), ("order of name", by_name)):
            table = {str(place): record for place, record in enumerate(records, first)}
            yield f"the image's index from {first}, in {order}", False, table


def _match_images(
    ids: Collection[ImageId], split: Split, evidence: _Evidence, path: str | Path
) -> dict[ImageId, Record]:
    matches = []
    for name, is_plain, table in _image_conventions(split):
        for spell in (str, _without_leading_zeros):
            spelt = {spell(key): record for key, record in table.items()}
            if len(spelt) == len(split.records):
                matches.append((name, is_plain, {each: spelt[spell(each)] for each in ids if spell(each) in spelt}))
    complete = [(name, match) for name, _, match in matches if len(match) == len(ids)]
    plain = [match for _, is_plain, match in matches if is_plain and len(match) == len(ids)]
    own_hits = evidence.hits(plain[0]).total() if plain else 0
    if complete and 2 * own_hits < evidence.count:
        hits, name, match = max(((evidence.hits(m).total(), n, m) for n, m in complete), key=lambda each: each[0])
        if hits > max(2 * own_hits, _MANY_HITS * evidence.count, 1):
            logger.warning(f"{path}: each image_id was read as {name}, since only then do the boxes lie on objects.")
            return match
    if plain:
        if rivals := [other for other in plain if any(other[each] is not plain[0][each] for each in ids)]:
            fault = f"{path}: each image_id is one image's id and another's file name"
            way_out = 'If names were meant, write them in full, as in "7.jpg".'
            if evidence.hits(rivals[0]).total() > max(own_hits, _FEW_HITS * evidence.count, _SURE_HITS):
                raise InputError(f"{fault}, and the boxes fit the names a little better. {way_out}")
            logger.warning(f"{fault}, and was read as the id. {way_out}")
        return plain[0]
    closest = max([{}, *(match for _, is_plain, match in matches if is_plain)], key=len)
    missing = sorted((each for each in ids if each not in closest), key=str)
    raise InputError(
        f"{path}: the annotations lack {len(missing)} of its {counted(len(ids), 'image')}, such as image_id "
        f"{missing[0]!r}. They have ids such as {[r.image_id for r in split.records[:3]]}. "
        "Give the data set and the split that the results were made from."
    )


def _without_leading_zeros(image_id: ImageId) -> str:
    text = str(image_id)
    return text.lstrip("0") if text.isdigit() else text


def _explain_misses(evidence: _Evidence, records: Mapping[ImageId, Record], path: str | Path) -> None:
    for name in _BOX_FORMATS:
        if evidence.hits(records, name).total() > max(_MANY_HITS * evidence.count, 2):
            raise InputError(
                f"{path}: the boxes fit the objects only as {name}. Write [x, y, width, height] in pixels."
            )
    logger.warning(
        f"{path}: almost none of the best boxes lies on an object of any class. Unless the model is untrained, its "
        "image ids mean other images, or its boxes are for resized images. File names are the safest ids."
    )


def _match_categories(
    used: Counter[int], split: Split, hits: Counter[tuple[int, int]], path: str | Path
) -> dict[int, int]:
    labels = range(1, len(split.classes) + 1)
    own = dict(zip(split.category_ids, labels, strict=True))
    others = {
        "the class's index, counted from 1": {label: label for label in labels},
        "the class's index, counted from 0": {label - 1: label for label in labels},
        "shifted: one more than the class's id": {key + 1: label for key, label in own.items()},
        "shifted: one less than the class's id": {key - 1: label for key, label in own.items()},
    }

    def agreement(table: Mapping[int, int]) -> int:
        return sum(count for (key, label), count in hits.items() if table.get(key) == label)

    if fitting := [(agreement(table), name) for name, table in others.items() if used.keys() <= table.keys()]:
        agreeing, name = max(fitting, key=lambda each: each[0])
        if agreeing > max(2 * agreement(own), hits.total() / 2, 1):
            logger.warning(f"{path}: each category_id was read as {name}, since only then do the classes agree.")
            return others[name]
    if hits.total() > 1 and agreement(own) < hits.total() / 3:
        (key, label), _ = max(hits.items(), key=lambda item: (own.get(item[0][0]) != item[0][1], item[1]))
        fault = (
            f"{path}: the boxes lie on objects, but mostly of another class. category_id {key} is often on "
            f"{split.classes[label - 1]!r}, whose id is {split.category_ids[label - 1]}. Check the classes' order."
        )
        usual = {key: label for (key, label), _ in reversed(hits.most_common())}
        is_reordered = len(set(usual.values())) == len(usual) > 1 and agreement(usual) >= _SURE_SHARE * hits.total()
        if is_reordered and hits.total() >= _SURE_HITS and agreement(own) < _FEW_HITS * hits.total():
            raise InputError(f"{fault} Give each detection its class's id in the annotations.")
        logger.warning(fault)
    if unknown := sorted(used.keys() - own.keys()):
        fault = f"{path}: category_id {_few(unknown)} is not among the data set's ({_few(sorted(own))})."
        if len(unknown) == len(used) or all(0 <= each <= len(own) for each in used):
            raise InputError(
                f"{fault} If the file holds a model's class indices, from 0 or from 1, replace each by its category's "
                "own id."
            )
        logger.warning(f"{fault} Scoring leaves out {counted(sum(used[each] for each in unknown), 'such detection')}.")
    return own


def _few(ids: list[int]) -> str:
    return ", ".join(map(str, ids if len(ids) <= 6 else [*ids[:5], "...", ids[-1]]))
