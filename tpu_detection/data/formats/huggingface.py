"""Hugging Face's layouts: a metadata.jsonl beside the images, or Parquet files that hold them."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tpu_detection.data import hub_datasets
from tpu_detection.data.formats import coco
from tpu_detection.data.formats.table_values import LIST_ROLES, note_fractions, settle_boxes, table_class
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading import limits, parsing
from tpu_detection.data.reading.discovery import Source
from tpu_detection.data.reading.parsing import EXPORT_AGAIN, as_dict, as_list
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import DEFAULT_CLASS, Draft, DraftImage, DraftObject

_BOXES = ("bbox", "bboxes", "box", "boxes")
_CLASSES = (
    "category",
    "categories",
    "label",
    "labels",
    "category_id",
    "class",
    "classes",
    "class_id",
    "class_labels",
    "name",
)
_HARMLESS = ("id", "area", "bbox_id", "image_id", "file_name", "segmentation", "iscrowd")


def find(source: Source, options: ReadOptions) -> list[Path]:
    tables = [file for file in source.given(".jsonl") if source.is_file or file.name == hub_datasets.METADATA]
    return [file for file in tables if '"file_name"' in parsing.peek(file)] or source.given(".parquet")


def read(files: list[Path], source: Source, options: ReadOptions, problems: Problems) -> Draft:
    draft, columns, box_key = Draft(), options.columns or {}, _BOXES[0]
    for file in files:
        with problems.at(file):
            split = source.split_of_table(file)
            table = hub_datasets.unpack_parquet(file) if file.suffix.lower() == ".parquet" else file
            names = _class_names(table.with_name(hub_datasets.CLASS_NAMES), problems)
            text = parsing.read_text(table, limits.JSON_BYTES, problems)
            unread: set[str] = set()
            for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
                if line.strip():
                    with problems.at(file, f"row {number}"):
                        row = _parse(line)
                        image = _image(row, file, table, split)
                        box_key, image.objects = _objects(row, f"row {number}", names, columns, unread)
                        draft.images.append(image)
            if unread:
                fault = Fault(
                    "Some fields of the objects are not read", "If one is the class, pass --columns class=NAME"
                )
                problems.warn(fault, file, show(sorted(unread)))
            fields = [columns["class"]] if "class" in columns else _CLASSES
            draft.classes += next((names[field] for field in fields if field in names), [])
    if len({(image.split, image.image_id) for image in draft.images}) < len(draft.images):
        for image in draft.images:
            image.image_id = None
    settle_boxes(draft.images, columns, box_key, source, problems)
    note_fractions(draft.images)
    used = {item.name for image in draft.images for item in image.objects}
    if draft.classes:
        ids = {name: index for index, name in enumerate(dict.fromkeys(draft.classes))}
    else:
        ids = {name: int(name) for name in sorted(filter(str.isdecimal, used), key=int)}
        draft.classes = list(ids)
    draft.category_ids = {image.split: ids for image in draft.images}
    return draft


def _class_names(file: Path, problems: Problems) -> dict[str, list[str]]:
    """By field, where the data set's features gave them."""
    content = as_dict(parsing.read_json(file, problems), "the file") if file.is_file() else {}
    return {key: parsing.class_names(as_list(content[key], key)) for key in content}


def _parse(line: str) -> dict[str, Any]:
    try:
        return as_dict(json.loads(line), "the row")
    except (ValueError, RecursionError) as error:
        raise Fault("A row is not valid JSON", EXPORT_AGAIN, str(error)) from None


def _image(row: Mapping[str, Any], file: Path, table: Path, split: str) -> DraftImage:
    if not isinstance(name := row.get("file_name"), str) or not name.strip():
        raise Fault("A row has no file_name", EXPORT_AGAIN, show(name))
    image = DraftImage(file, split, (name,), size=parsing.image_size(row.get("height"), row.get("width")))
    image.path = table.parent / name if table != file else None
    image.image_id = None if row.get("image_id") is None else parsing.identifier(row["image_id"], "image_id")
    return image


def _objects(
    row: Mapping[str, Any], record: str, names: Mapping[str, list[str]], columns: Mapping[str, str], unread: set[str]
) -> tuple[str, list[DraftObject]]:
    """The boxes' field, and the objects with its numbers as they stand. It adds the other fields to `unread`."""
    box_keys = [columns[role] for role in LIST_ROLES if role in columns] or _BOXES
    class_keys = [columns["class"]] if "class" in columns else _CLASSES
    objects = []
    key = box_keys[0]
    for index, entry in enumerate(_entries(row, box_keys)):
        key = next(key for key in box_keys if key in entry)
        if len(values := parsing.numbers(entry[key], key)) != 4:
            raise Fault("A box is not a list of four numbers", EXPORT_AGAIN, show(entry[key]))
        field = next((each for each in class_keys if each in entry), None)
        if field is None and "class" in columns:
            raise Fault("An object lacks the field that --columns names", "Name one of its own", show(list(entry)))
        unread |= entry.keys() - {key, field, *_HARMLESS}
        label = DEFAULT_CLASS if field is None else entry[field]
        if field and field in names and isinstance(label, int):
            if not 0 <= label < len(names[field]):
                raise Fault("A class is not among the data set's names", EXPORT_AGAIN, str(label))
            label = names[field][label]
        item = DraftObject(f"{record}, object {index + 1}", table_class(label), tuple(values.tolist()))
        item.segmentation = coco.read_segmentation(entry.get("segmentation"))
        item.crowd = parsing.flag(entry.get("iscrowd"), "iscrowd")
        objects.append(item)
    return key, objects


def _entries(row: Mapping[str, Any], box_keys: Any) -> Iterator[Mapping[str, Any]]:
    """A row has its objects as a list, or as a list for each field, at its top or under one key."""
    for holder in (*row.values(), row):
        if isinstance(holder, list) and holder and all(isinstance(each, dict) for each in holder):
            if all(each.keys() & set(box_keys) for each in holder):
                yield from holder
                return
        elif isinstance(holder, dict) and (key := next((key for key in box_keys if key in holder), None)):
            count = len(as_list(holder[key] or [], key))
            fields = {name: values for name, values in holder.items() if isinstance(values, list)}
            if uneven := [name for name in fields if name in _CLASSES and len(fields[name]) != count]:
                raise Fault("A row's lists differ in length", EXPORT_AGAIN, f"{key} and {uneven[0]}")
            yield from ({n: v[index] for n, v in fields.items() if len(v) == count} for index in range(count))
            return
    if not any(value in ([], None) for value in row.values()):
        raise Fault("A row has no boxes", "Name their field, as in --columns xywh=NAME", f"it has {show(list(row))}")
