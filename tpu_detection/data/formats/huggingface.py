"""Hugging Face's layouts: a metadata.jsonl beside the images, or Parquet files that hold them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpu_detection.data.formats.box_lists import fits
from tpu_detection.data.formats.csv_columns import could_be_class
from tpu_detection.data.formats.object_fields import add_entry, box_fields, class_field, entries, spread_over
from tpu_detection.data.formats.table_objects import TableObjects
from tpu_detection.data.formats.table_reading import NO_COLUMN, TableReading, is_empty
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading import hub_datasets, limits, parsing
from tpu_detection.data.reading.discovery import Source
from tpu_detection.data.reading.parsing import EXPORT_AGAIN, as_dict, as_list
from tpu_detection.data.reading.problems import Fault, Problems, show, show_size
from tpu_detection.data.reading.raw_labels import Draft, DraftImage

_TOP = "."
"""This stands for the row itself, where its boxes are not nested in a field."""
_NOT_LABELS = re.compile(r"pred|ignore|proposal", re.IGNORECASE)
_OF_THE_IMAGE = ("file_name", "image_id", "width", "height", "split")


def find(source: Source, options: ReadOptions) -> list[Path]:
    tables = [file for file in source.given(".jsonl") if source.is_file or file.name.lower() == hub_datasets.METADATA]
    return tables if any('"file_name"' in parsing.peek(file) for file in tables) else source.given(".parquet")


def read(files: list[Path], source: Source, options: ReadOptions, problems: Problems) -> Draft:
    reading = TableReading(source, options, problems)
    draft, objects, tables = Draft(), TableObjects(reading), []
    for file in files:
        with problems.at(file):
            tables.append(_Table.of(file, reading))
    holders = _label_holders({name for table in tables for name in table.holders}, reading)
    _check_named_fields(tables, reading)
    # Splits that the files give win over a split field, which may only tell where a row first came from.
    file_splits = {reading.split_of_file(file) for file in files}
    row_splits = {value for table in tables for value in table.splits}
    is_one_split = len(file_splits) == 1 and len(row_splits) > 1 and not reading.options.early_rules
    for table in tables:
        table.read(holders, bool(row_splits) and (is_one_split or "split" in reading.given), objects, draft)
    if len({(image.split, image.image_id) for image in draft.images}) < len(draft.images):
        for image in draft.images:
            image.image_id = None
    misstated = _without_wrong_sizes(draft.images, reading)
    objects.settle()
    _review_wrong_sizes(misstated, len(draft.images), reading)
    used = {item.name for image in draft.images for item in image.objects}
    if draft.classes:
        ids = {name: index for index, name in enumerate(dict.fromkeys(draft.classes))}
    else:
        ids = {name: int(name) for name in sorted(filter(str.isdecimal, used), key=int)}
        draft.classes = list(ids)
    draft.category_ids = {image.split: ids for image in draft.images}
    return draft


@dataclass
class _Table:
    file: Path
    metadata: Path
    """The file itself, or what a Parquet file was unpacked to."""
    lines: list[str]
    class_names: dict[str, list[str]]
    """The names that the data set's features give, by the path of their field, such as objects.category."""
    holders: set[str] = field(default_factory=set)
    """The fields under which some row has boxes."""
    splits: set[str] = field(default_factory=set)
    """The values of the rows' split field."""

    @staticmethod
    def of(file: Path, reading: TableReading) -> "_Table":
        metadata = hub_datasets.unpack_parquet(file) if file.suffix.lower() == ".parquet" else file
        names_file = metadata.with_name(hub_datasets.CLASS_NAMES)
        names = as_dict(parsing.read_json(names_file), "the file") if names_file.is_file() else {}
        lines = re.split(r"\r*\n|\r", parsing.read_text(metadata, limits.JSON_BYTES))
        table = _Table(file, metadata, lines, {key: parsing.class_names(as_list(names[key], key)) for key in names})
        for line in lines:
            with suppress(Fault):  # `read` reports it.
                table.holders.update(_holders(row := _parse(line), reading.given))
                if (split := reading.given.get("split", "split")) in row:
                    table.splits.add("" if is_empty(row[split]) else str(row[split]))
        return table

    def read(self, holders: set[str], rows_have_splits: bool, objects: TableObjects, draft: Draft) -> None:
        reading, problems = objects.reading, objects.reading.problems
        given, split = reading.given, reading.split_of_file(self.file)
        images: dict[tuple[str, tuple[str, ...]], DraftImage] = {}
        declared: dict[str, list[str]] = {}
        unread: set[str] = set()
        for number, line in enumerate(self.lines, 1):
            if not line.strip():
                continue
            with problems.at(self.file, f"row {number}"):
                image = self._image(row := _parse(line), split, given)
                if rows_have_splits:
                    image.split = reading.split_of_row(row.get(given.get("split", "split")), split)
                holder, found = _objects_of(row, holders, reading)
                earlier = images.setdefault((image.split, image.names), image)
                if earlier is not image and holder == _TOP:  # A row for each box.
                    image = earlier
                else:
                    draft.images.append(image)
                problems.ledger.see(self.file, len(found))
                for index, entry in enumerate(found, 1):
                    if name := class_field(entry, given):
                        is_nested = holder != _TOP and any(name in each for each in _records(row[holder]))
                        if (path := f"{holder}.{name}" if is_nested else name) in self.class_names:
                            names = declared.setdefault(path, self.class_names[path])
                            entry = entry | {name: _named(entry[name], names)}
                    add_entry(objects, image, f"row {number}, object {index}", entry)
                    if name and holder != _TOP:
                        unread.update(k for k in entry.keys() - unread - {name} if could_be_class(k, entry[k]))
        if unread.difference(given.values()):
            fault = Fault("Some fields of the objects are not read", "If one is the class, pass --columns class=NAME")
            problems.warn(fault, self.file, show(sorted(unread.difference(given.values()))))
        draft.classes += (name for names in declared.values() for name in names)

    def _image(self, row: Mapping[str, Any], split: str, given: Mapping[str, str]) -> DraftImage:
        if not isinstance(name := row.get("file_name"), str) or not name.strip():
            raise Fault("A row has no file_name", EXPORT_AGAIN, show(name))
        size = parsing.image_size(*(row.get(given.get(f"image_{side}", side)) for side in ("height", "width")))
        image = DraftImage(self.file, split, (name,), size=size)
        image.path = self.metadata.parent / name if self.metadata != self.file else None
        image.image_id = None if row.get("image_id") is None else parsing.identifier(row["image_id"], "image_id")
        return image


def _parse(line: str) -> dict[str, Any]:
    try:
        return as_dict(json.loads(line), "the row")
    except (ValueError, RecursionError) as error:
        raise Fault("A row is not valid JSON", EXPORT_AGAIN, str(error)) from None


def _named(label: Any, names: Sequence[str]) -> Any:
    if not isinstance(label, int):
        return label
    if not 0 <= label < len(names):
        raise Fault("A class is not among the data set's names", EXPORT_AGAIN, str(label))
    return names[label]


def _records(value: Any) -> list[dict[str, Any]]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _holders(row: Mapping[str, Any], given: Mapping[str, str]) -> list[str]:
    """Return the fields of a row that can hold boxes."""
    nested = [name for name, value in row.items() if any(box_fields(each, given) for each in _records(value))]
    at_top = box_fields(row, given)
    # Beside a field of objects, a row's own x, y, width and height describe its image.
    has_own = at_top["box"] not in nested if "box" in at_top else at_top and not nested
    return [*nested, _TOP] if has_own else nested


def _check_named_fields(tables: Sequence[_Table], reading: TableReading) -> None:
    for role, name in reading.given.items():
        keys = {json.dumps(name), json.dumps(name, ensure_ascii=False)}
        lines = (line for table in tables for line in table.lines)
        if tables and name not in (NO_COLUMN, _TOP) and not any(key in line for line in lines for key in keys):
            reading.ask(Fault("No row has a field that --columns names", "Name an existing field", f"{role}={name}"))


def _label_holders(holders: set[str], reading: TableReading) -> set[str]:
    if "objects" in reading.given:
        return {reading.given["objects"]}
    if reading.options.early_rules:
        return holders
    return {name for name in holders if not _NOT_LABELS.search(name)} or holders


def _objects_of(row: dict[str, Any], holders: set[str], reading: TableReading) -> tuple[str, list[dict[str, Any]]]:
    """Return the field that holds the row's objects, and a record for each object."""
    given, own, early_rules = reading.given, _holders(row, reading.given), reading.options.early_rules
    found = {name: entries(row[name], given) for name in row if name in holders}
    if _TOP in holders and _TOP in own:
        found[_TOP] = entries({name: row[name] for name in row if name not in own}, given)
    if not found:
        unread = [value for name, value in row.items() if name not in own and not is_empty(value)]
        if not any(map(is_empty, row.values())) or any(isinstance(value, list | dict) for value in unread):
            remedy = "Name their field, as in --columns box=NAME, or give the row an empty list of objects"
            reading.ask(Fault("A row has no boxes", remedy, f"it has {show(list(row))}"))
        return _TOP, []
    filled = own if early_rules else [name for name in found if found[name]]
    if len(filled) > 1:
        ways = " or ".join(f"--columns objects={name}" for name in filled)
        reading.ask(Fault("Several fields of a row could hold its objects", f"Say which with {ways}"))
    holder = filled[0] if filled else next(iter(found))
    records = found.get(holder, [])
    if early_rules or not records or holder == _TOP or any(class_field(each, given) for each in records):
        return holder, records
    # Objects without a class may have it at the top of the row.
    others = {name: row[name] for name in row if name not in (*own, *_OF_THE_IMAGE) and not _records(row[name])}
    if given.get("class") != "name" and "name" in others:
        del others["name"]
    return holder, [shared | each for shared, each in zip(spread_over(others, len(records)), records, strict=True)]


def _without_wrong_sizes(
    images: Sequence[DraftImage], reading: TableReading
) -> list[tuple[DraftImage, tuple[int, int]]]:
    """Remove each stated size that is not the image's, and return those. The datasets library ignores sizes."""
    wrong = []
    for image in () if reading.options.early_rules else images:
        if image.size and (info := reading.inspect(image)) and not info.has_size(image.size):
            wrong.append((image, image.size))
            image.size = None
    return wrong


def _review_wrong_sizes(wrong: Sequence[tuple[DraftImage, tuple[int, int]]], total: int, reading: TableReading) -> None:
    """Tolerate a few wrong sizes, as in CPPE-5. An image whose boxes fit only the stated size was resized later."""
    are_many = len(wrong) > total / 2
    for image, stated in wrong:
        size, boxes = reading.size(image), [item.box for item in image.objects if item.box]
        assert size is not None
        detail = f"it is {show_size(size)}, and its row says {show_size(stated)}"
        was_resized = all(fits(box, stated) for box in boxes) and not all(fits(box, size) for box in boxes)
        if was_resized or (are_many and reading.options.skip_bad_images):
            image.size = stated  # That makes it a bad image.
        elif are_many and not image.in_fractions:
            cause = "Most images are not of their stated size, and the boxes could be for either"
            remedy = f"Use the images that were labelled, or if these are, pass --columns image_width={NO_COLUMN}"
            raise Fault(cause, remedy, f"{image.record}: {detail}", image.label_file)
        else:
            fault = Fault("An image is not of its stated size, so its own was used", "See check-data --preview", detail)
            reading.problems.warn(fault, image.label_file, image.record)
