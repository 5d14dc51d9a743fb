"""COCO's results format: a JSON list with one object for each detection."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pydantic import ValidationError

from tpu_detection.core import rle
from tpu_detection.core.records import Box, Detection, Record, Rle, Split
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import Detections, pair_with_records, xywh
from tpu_detection.evaluation.predictions_file import PredictionsFile
from tpu_detection.evaluation.result_ids import ResultEntry, match_ids
from tpu_detection.process.garbage import collector_paused
from tpu_detection.storage.atomic_file import replacing
from tpu_detection.storage.location import Location
from tpu_detection.storage.ownership import check_replaceable

MAX_FILE_BYTES = 4 * 2**30
RESULTS_SIGNATURE = rb'\[\n(\]\n\Z|\{"image_id": [^\n]+, "category_id": -?\d+, "score": [^,]+, "bbox": )'
_FORMAT = 'A results file is a JSON list of {"image_id", "category_id", "score", "bbox": [x, y, width, height]}.'


def check_results_file(path: str | os.PathLike[str]) -> Path:
    """Return the path, or raise an error if results may not be written there."""
    if (file := Location.of(path)).is_remote:
        raise InputError(f"{file} is a URL. Save the results to a local file.")
    check_replaceable(file, RESULTS_SIGNATURE, "Give --save-results a new file.")
    return file.path


def write_results(path: str | Path, split: Split, detections: Detections) -> None:
    """Write detections under the data set's own image and category ids."""
    with replacing(check_results_file(path)) as file:
        file.write("[")
        separator = "\n"
        for record, found in pair_with_records(split, detections):
            for each in found:
                entry: dict[str, Any] = {
                    "image_id": record.image_id,
                    "category_id": split.category_ids[each.label - 1],
                    "score": each.score,
                    "bbox": xywh(each.box),
                }
                if each.mask is not None:
                    entry["segmentation"] = each.mask
                if each.keypoints is not None:
                    entry["keypoints"] = each.keypoints.ravel().tolist()
                file.write(separator + json.dumps(entry))
                separator = ",\n"
        file.write("\n]\n")


def read_results(path: str | Path, split: Split) -> dict[int | str, list[Detection]]:
    """Return the detections of every image of `split`, by the image's id."""
    return ResultsFile(path).detections(split)


class ResultsFile:
    """A file that has been read, but not yet matched with a data set. It may also be a predictions.json."""

    @collector_paused()
    def __init__(self, path: str | Path) -> None:
        self._path, content = path, _load(Path(path))
        self.predictions = PredictionsFile(path, content) if PredictionsFile.recognises(content) else None
        raws = self.predictions.as_results() if self.predictions else _listed(content, path)
        self._entries = [_validate(raw, path, number) for number, raw in enumerate(raws, 1)]
        self.is_empty = not self._entries
        self.has_masks = self._all_have("segmentation")
        self.has_keypoints = self._all_have("keypoints")

    @collector_paused()
    def detections(self, split: Split, renaming: Mapping[str, str] | None = None) -> dict[int | str, list[Detection]]:
        """Return the detections of every image of `split`. `renaming` maps the class names of a predictions.json."""
        if self.predictions:
            records, labels = self.predictions.match(split, renaming or {})
        else:
            records, labels = match_ids(self._entries, split, self._path)
        found: dict[int | str, list[Detection]] = {record.image_id: [] for record in split.records}
        for number, entry in enumerate(self._entries, 1):
            if entry.category_id not in labels or entry.image_id not in records:
                continue
            record = records[entry.image_id]
            try:
                found[record.image_id].append(_detection(entry, labels[entry.category_id], record, split))
            except InputError as error:
                raise InputError(f"{self._path}, detection {number} of image {entry.image_id}: {error}") from None
        return found

    def _all_have(self, field: str) -> bool:
        has = [bool(getattr(entry, field)) for entry in self._entries]
        if any(has) and not all(has):
            raise InputError(
                f'{self._path}: detection {has.index(True) + 1} has "{field}" and detection '
                f"{has.index(False) + 1} does not. Give it for all or for none."
            )
        return any(has)


def _load(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB. Keep fewer detections per image.")
        # Given bytes, json copes with byte-order marks and UTF-16.
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a results file.") from None
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. {_FORMAT}") from None


def _listed(content: Any, path: str | Path) -> list:
    if isinstance(content, dict):
        content = content.get("annotations")
    if not isinstance(content, list):
        raise InputError(f"{path} holds no list of detections. {_FORMAT}")
    return content


def _validate(raw: Any, path: str | Path, number: int) -> ResultEntry:
    if not isinstance(raw, dict):
        raise InputError(f"{path}, detection {number}: {raw!r:.60} is not a JSON object. {_FORMAT}")
    try:
        return ResultEntry.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        field = first["loc"][0]
        cause = f"is {raw[field]!r:.60}. {first['msg']}" if field in raw else "is missing"
        raise InputError(f'{path}, detection {number}: "{field}" {cause}. {_FORMAT}') from None


def _detection(entry: ResultEntry, label: int, record: Record, split: Split) -> Detection:
    mask = _mask(entry.segmentation, record) if entry.segmentation else None
    keypoints = None
    if entry.keypoints is not None:
        count = len(split.keypoints.names) if split.keypoints else -(-len(entry.keypoints) // 3)
        if len(entry.keypoints) != 3 * count:
            raise InputError(
                f'"keypoints" has {len(entry.keypoints)} numbers. Give x, y and a score for each of the '
                f"{count} keypoints."
            )
        keypoints = np.array(entry.keypoints).reshape(count, 3)
    return Detection(label, _box(entry.bbox, mask, keypoints), entry.score, mask, keypoints)


def _box(bbox: list[float] | None, mask: Rle | None, keypoints: np.ndarray | None) -> Box:
    if bbox is None and mask is not None:
        bbox = coco_mask.toBbox(mask).tolist()
    if bbox is None and keypoints is not None:
        xs, ys, _ = keypoints.T.tolist()
        return min(xs), min(ys), max(xs), max(ys)
    if bbox is None:
        raise InputError(f'it has no "bbox", "segmentation" or "keypoints". {_FORMAT}')
    x, y, width, height = bbox
    if width < 0 or height < 0:
        raise InputError(f'"bbox" {bbox} has a negative size. Give [x, y, width, height].')
    return x, y, x + width, y + height


def _mask(segmentation: Any, record: Record) -> Rle:
    size = [record.height, record.width]
    if isinstance(segmentation, list):
        return rle.from_segmentation([_polygon(each, record) for each in segmentation], *size)
    if not isinstance(segmentation, dict) or not {"size", "counts"} <= segmentation.keys():
        raise InputError('"segmentation" must be {"size", "counts"} or a list of polygons.')
    if segmentation["size"] not in (size, [str(length) for length in size]):
        raise InputError(
            f"the mask's height and width are {segmentation['size']!r:.60}, but the image's are {size}. "
            "Encode masks at the image's own size."
        )
    with suppress(ValueError):
        return rle.checked(segmentation["counts"], *size)
    raise InputError(
        f'the mask\'s "counts" are not runs that add up to {size[0]}x{size[1]} pixels. Encode it with '
        'pycocotools.mask.encode, and store counts.decode("ascii").'
    )


def _polygon(numbers: Any, record: Record) -> np.ndarray:
    try:
        polygon = np.array(numbers, float)
    except (TypeError, ValueError, OverflowError):
        polygon = np.empty(0)
    # pycocotools walks every pixel of the outline, so a far-off point would exhaust memory.
    near = np.abs(polygon) <= 10 * max(record.height, record.width)
    if polygon.ndim != 1 or len(polygon) < 6 or len(polygon) % 2 or not near.all():
        raise InputError(
            f"{numbers!r:.60} is not a polygon in the image. Give [[x1, y1, x2, y2, x3, y3, ...]] in pixels."
        )
    return polygon
