"""COCO JSON, as COCO, Roboflow, CVAT, Label Studio, VIA, makesense and FiftyOne write it."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tpu_detection.core.records import Box, KeypointSchema, Rle
from tpu_detection.data.formats import coco_categories
from tpu_detection.data.formats.box_lists import around_turned
from tpu_detection.data.masks import checked_rle
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading import parsing
from tpu_detection.data.reading.discovery import SPLIT_WORDS, UNSPLIT, Source, path_parts, words
from tpu_detection.data.reading.ledger import is_much
from tpu_detection.data.reading.parsing import EXPORT_AGAIN, as_dict, as_list
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import Draft, DraftImage, DraftObject

_SIGNATURE = re.compile(r'"(images|annotations)"\s*:\s*\[\s*[{\]]|"(image_id|file_name)"\s*:')
_OTHER_TASKS = ("dataset_info", "captions_", "stuff_", "panoptic_", "image_info_")


def find(source: Source, options: ReadOptions) -> list[Path]:
    candidates = [file for file in source.given(".json") if source.is_file or not file.name.startswith(_OTHER_TASKS)]
    found = {file for file in candidates if _is_coco(parsing.peek(file))}
    # A split's file that is too damaged to recognise must be reported, and is named like the others.
    kinds = {_without_split(file) for file in found}
    return [
        file
        for file in candidates
        if file in found or (_without_split(file) in kinds and source.split_of_table(file) != UNSPLIT)
    ]


def read(files: list[Path], source: Source, options: ReadOptions, problems: Problems) -> Draft:
    draft = Draft()
    schemas: dict[tuple[str, ...], tuple[KeypointSchema, Path]] = {}
    splits = {file: source.split_of_table(file) for file in files}
    for split, file in _one_file_a_split(splits, options, problems).items():
        with problems.at(file):
            for schema in _read_file(file, split, draft, options, problems):
                schemas.setdefault(schema.names, (schema, file))
    if "train" in splits.values():
        for file in (file for file in files if splits[file] == UNSPLIT):
            _note_unread(file, draft, problems)
    if len(schemas) == 1:
        [(draft.keypoints, _)] = schemas.values()
    else:
        report = problems.error if options.keypoints else problems.warn
        cause = "Categories or splits differ in their keypoints, so keypoints cannot be learnt"
        for names, (_, file) in schemas.items():
            report(Fault(cause, "List the same keypoints for each", show(names)), file)
    return draft


def _is_coco(text: str) -> bool:
    if text.startswith('{"version": 1, "classes": '):  # What `predict` writes beside its labels.
        return False
    return text.lstrip().startswith("{") and bool(_SIGNATURE.search(text)) and '"imagePath"' not in text


def _without_split(file: Path) -> tuple[str, ...]:
    return tuple(word for word in words(file.stem) if word not in SPLIT_WORDS)


def _one_file_a_split(splits: dict[Path, str], options: ReadOptions, problems: Problems) -> dict[str, Path]:
    chosen = {}
    for split in ("train" if "train" in splits.values() else UNSPLIT, "val", "test"):
        group = [file for file in splits if splits[file] == split]
        group = [file for file in group if ("keypoints" in words(file.stem)) == bool(options.keypoints)] or group
        if len(group) > 1:
            fault = Fault("Several COCO files are for the same split", "Give the path of one, or move the others away")
            for file in group:
                problems.error(fault, file, f"split {split}")
        elif group:
            chosen[split] = group[0]
    return chosen


def _note_unread(file: Path, draft: Draft, problems: Problems) -> None:
    """Report a file that was not read, unless it only repeats the splits' images, as their source file does."""
    known = {name for image in draft.images for name in path_parts(image.names[0])[-1:]}
    others: set[str] = set()
    with suppress(Fault):
        content = as_dict(parsing.read_json(file, _pack_polygons), "the file")
        entries = as_list(content.get("images") if content.get("annotations") else [], '"images"')
        names = (str(as_dict(entry, "the image").get("file_name")) for entry in entries)
        others = {part for name in names for part in path_parts(name)[-1:]} - known
    report = problems.lose if is_much(len(others), len(others) + len(draft.images)) else problems.warn
    remedy = "Put train, val or test in its name, or give its path to read it alone"
    report(Fault("A COCO file of no split was not read", remedy, f"{len(others):,} images are in no other"), file)


def _read_file(file: Path, split: str, draft: Draft, options: ReadOptions, problems: Problems) -> list[KeypointSchema]:
    """Add the file to `draft`, and return the keypoints that its categories have."""
    content = as_dict(parsing.read_json(file, _pack_polygons), "the file")
    entries = as_list(content.get("images"), '"images"')
    annotations = as_list(content.get("annotations", [] if split == "test" else None), '"annotations"')
    categories = coco_categories.by_id(content, file, problems)
    names = {key: category["name"] for key, category in categories.items()}
    images = _images(entries, file, split, problems)
    if split == UNSPLIT:
        _take_stated_splits(entries, images, options, problems)
    used = set()
    problems.ledger.see(file, len(annotations))
    for index, entry in enumerate(annotations):
        annotations[index] = None  # Keeps the peak memory near that of the result.
        record = f"annotations[{index}]"
        try:
            if "id" in as_dict(entry, "the annotation"):
                record = f"{record} (id {entry['id'] if type(entry['id']) is int else show(entry['id'])})"
            key, name = coco_categories.class_of(entry, names)
            used.add(key)
            item = _object(entry, record, name, options)
            if (image_id := parsing.identifier(entry.get("image_id"), "image_id")) not in images:
                raise Fault('An image_id is not among the "images"', EXPORT_AGAIN, show(image_id))
            images[image_id].objects.append(item)
        except Fault as fault:
            problems.error(fault, file, record)
    draft.images += [image for image in images.values() if image.names]
    classes, ids = coco_categories.classes_and_ids(categories, used)
    draft.classes += classes
    draft.category_ids |= dict.fromkeys({image.split for image in images.values()}, ids)
    _check_box_convention(list(images.values()), options)
    poses = (item.keypoints for image in images.values() for item in image.objects if item.keypoints is not None)
    if (first := next(poses, None)) is None:
        return []
    return coco_categories.schemas([categories[key] for key in categories if key in used], len(first))


def _pack_polygons(entry: dict) -> dict:
    """Turn polygons into arrays while parsing: as lists they take four times the memory."""
    polygons = entry.get("segmentation")
    if type(polygons) is list and polygons:
        with suppress(TypeError, OverflowError):  # Anything unusual is left for the careful path.
            if all(type(flat) is list and math.hypot(*flat) < parsing.NUMBER_LIMIT for flat in polygons):
                entry["segmentation"] = tuple(np.array(flat, dtype=np.float64) for flat in polygons)
    return entry


def _images(entries: list, file: Path, split: str, problems: Problems) -> dict[int | str, DraftImage]:
    images: dict[int | str, DraftImage] = {}
    for index, entry in enumerate(entries):
        with problems.at(file, f"images[{index}]"):
            image_id = parsing.identifier(as_dict(entry, "the image").get("id"), "id")
            if image_id in images:
                raise Fault("Two images have one id", "Give each its own, also in the annotations", show(image_id))
            # Listed at once, so that its annotations are not blamed for a fault below.
            image = images[image_id] = DraftImage(file, split, (), image_id=image_id)
            name = entry.get("file_name") or entry.get("coco_url")
            if not isinstance(name, str) or not name.strip():
                raise Fault("An image has no file_name", EXPORT_AGAIN, show(name))
            image.size = parsing.image_size(entry.get("height"), entry.get("width"))
            image.names = (name,)
    return images


def _take_stated_splits(
    entries: list, images: dict[int | str, DraftImage], options: ReadOptions, problems: Problems
) -> None:
    """Give each image the split that its `split` field names. check-data --write-coco writes that field."""
    if len(entries) != len(images):  # That is already an error.
        return
    unknown: dict[str, DraftImage] = {}
    for entry, image in zip(entries, images.values(), strict=True):
        word = str(entry.get("split") or UNSPLIT)
        word = word if options.early_rules else word.strip().casefold()
        image.split = SPLIT_WORDS.get(word, UNSPLIT)
        if image.split == UNSPLIT != word and image.names:
            unknown.setdefault(word, image)
    if not options.early_rules and any(image.split != UNSPLIT for image in images.values()):
        for word, image in unknown.items():
            fault = Fault("An image's split is unknown", "Write train, val or test", show(word))
            problems.error(fault, image.label_file, image.record)


def _object(entry: dict, record: str, name: str, options: ReadOptions) -> DraftObject:
    item = DraftObject(record, name, _box(entry.get("bbox")), read_segmentation(entry.get("segmentation")))
    if item.box and not options.early_rules:
        item.box = _as_stated(item.box, entry)
    if area := entry.get("area"):
        item.area = max(parsing.number(area, "area"), 0)
    if crowd := entry.get("iscrowd"):
        item.crowd = parsing.flag(crowd, "iscrowd") and (options.early_rules or not _is_brush_mask(entry))
    if entry.get("keypoints") and options.keypoints is not False:
        values = parsing.numbers(entry["keypoints"], "keypoints")
        if len(values) % 3:
            raise Fault("The keypoints are not triples of x, y and visibility", EXPORT_AGAIN, f"{len(values)} numbers")
        item.keypoints = values.reshape(-1, 3)
    return item


def _as_stated(box: Box, entry: dict) -> Box:
    """Apply detectron2's box mode, or the rotation that CVAT writes beside the unrotated rectangle."""
    x, y, right, bottom = box
    if (mode := entry.get("bbox_mode", 1)) in (0, "BoxMode.XYXY_ABS", "XYXY_ABS"):
        box = x, y, right - x, bottom - y
    elif mode not in (1, None, "BoxMode.XYWH_ABS", "XYWH_ABS"):
        raise Fault("A bbox_mode is not read", "Write each bbox as [x, y, width, height] in pixels", show(mode))
    attributes = entry.get("attributes")
    if isinstance(attributes, dict) and "occluded" in attributes and attributes.get("rotation"):
        turned = around_turned(box, math.radians(parsing.number(attributes["rotation"], "rotation")))
        return box if entry.get("segmentation") else turned
    return box


def _is_brush_mask(entry: dict) -> bool:
    """True if iscrowd only means that the mask is no polygon. CVAT does that, and is known by `occluded`."""
    attributes = entry.get("attributes")
    if not isinstance(attributes, dict) or not isinstance(entry.get("segmentation"), dict):
        return False
    return "occluded" in attributes and not attributes.get("is_crowd")


def _box(value: Any) -> Box | None:
    if not value:
        return None
    if len(as_list(value, "bbox")) != 4:
        raise Fault("A bbox is not [x, y, width, height]", EXPORT_AGAIN, show(value))
    x, y, width, height = [parsing.number(part, "a value of bbox") for part in value]
    return x, y, x + width, y + height


def read_segmentation(value: Any) -> list[np.ndarray] | Rle | None:
    if not value:
        return None
    if isinstance(value, dict):
        return checked_rle(value)
    if not isinstance(value, tuple):
        first = as_list(value, "segmentation")[0]
        is_one_polygon = not isinstance(first, list) or all(_is_point(part) for part in value)
        value = [parsing.numbers(part, "segmentation") for part in ([value] if is_one_polygon else value)]
    elif len(value) >= 3 and all(len(part) == 2 for part in value):
        value = [np.concatenate(value)]
    return [polygon for polygon in value if len(polygon)] or None


def _is_point(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list)


def _check_box_convention(images: list[DraftImage], options: ReadOptions) -> None:
    """Refuse boxes that all make sense as corners, and often do not as COCO's widths and heights."""
    count = outside = by_area = 0
    for image in images:
        for item in image.objects:
            if item.box and image.size:
                x, y, right, bottom = item.box
                if not (x < right - x <= image.size[1] + 1 and y < bottom - y <= image.size[0] + 1):
                    return
                count += 1
                outside += right > image.size[1] + 2 or bottom > image.size[0] + 2
                as_corners = (right - 2 * x) * (bottom - 2 * y)
                by_area += min(x, y) > 1 and abs((item.area or 0) - as_corners) < 0.001 * as_corners
    remedy = "Write each bbox as [x, y, width, height]"
    if by_area >= max(3, count / 2) and not options.early_rules:
        raise Fault("The boxes look like [x1, y1, x2, y2]", remedy, f"the areas of {by_area:,} of {count:,} fit that")
    if outside >= max(3, count / 10):
        detail = f"{outside:,} of {count:,} leave their image, and none would as corners"
        raise Fault("The boxes look like [x1, y1, x2, y2]", remedy, detail)
