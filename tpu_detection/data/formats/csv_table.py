"""Tables as Kaggle's competitions and Roboflow give them: a row for each box, each mask or each image."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tpu_detection.data.formats import csv_cells, object_fields
from tpu_detection.data.formats.csv_columns import (
    CLASS_LISTS,
    IMAGE_AND_CLASS,
    ROLES,
    SPLIT_FLAGS,
    column_key,
    further_boxes,
    split_column,
)
from tpu_detection.data.formats.csv_rows import Header, Row, data_rows, find_header
from tpu_detection.data.formats.table_objects import TableObjects, has_box, table_class
from tpu_detection.data.formats.table_reading import NO_COLUMN, TableReading, is_empty
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading import limits, parsing
from tpu_detection.data.reading.discovery import Source
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import Draft, DraftImage, DraftObject

SUFFIXES = (".csv", ".tsv")
_NOTHING = re.compile(r"no(finding|object|box|label|defect)s?|background|bg|negative|normal|empty|0|00")
"""What the class column says of an image without objects."""
_SIDES = {"xmin", "ymin", "xmax", "ymax", "x", "y", "cx", "cy", "w", "h"}
_RUNS = re.compile(r"(\d+ ){5}\d")
_NULLS = ("nan", "null", "<na>", "#n/a")
_ROW_OF_A_BOX = re.compile(r"^(?=.*\.(jpe?g|png|tiff?|bmp|webp)\b)(.*?[,;\t|\[] *[\d.]+){4}", re.I | re.M)


def find(source: Source, options: ReadOptions) -> list[Path]:
    tables = [file for file in source.given(*SUFFIXES) if is_table(file, options)]
    # A competition's sample of a submission has the labels' columns, and made-up values.
    return [file for file in tables if "submission" not in file.stem.casefold()] or tables


def read(files: list[Path], source: Source, options: ReadOptions, problems: Problems) -> Draft:
    reading = TableReading(source, options, problems)
    draft, objects = Draft(images_among=source.images), TableObjects(reading)
    owners: dict[tuple[str, tuple[str, ...], Path], Path] = {}
    tables = []
    for file in files:
        with problems.at(file):
            text = parsing.read_text(file, limits.JSON_BYTES)
            if (header := find_header(text, reading.given)) is None:
                raise unknown_columns(file, options)
            table = _Table(file, header, objects)
            table.read(data_rows(text, header, file, reading))
            tables.append(table)
            for image in table.images.values():
                if (owner := owners.setdefault((image.split, image.names, file.parent), file)) != file:
                    raise Fault("Two tables label the same images", "Give the path of one", f"as does {owner}")
            draft.images += table.images.values()
    classes = {item.name for image in draft.images for item in image.objects}
    for table in tables:
        table.account_for_rows_without_boxes(classes)
    _check_other_tables(files, reading)
    objects.settle()
    return draft


def is_table(file: Path, options: ReadOptions) -> bool:
    given = options.columns or {}
    if not all(map(str.isascii, given.values())):  # Names outside ASCII do not survive a peek.
        return True
    try:
        header = find_header(parsing.peek(file), given)
    except Fault:  # Reading it reports what is ambiguous.
        return True
    return header is not None and not (options.early_rules and next(iter(header.columns)) == "runs")


def unknown_columns(file: Path, options: ReadOptions) -> Fault:
    """Return the error for a table that `find` has passed over."""
    first = next(filter(str.strip, parsing.peek(file).splitlines()), "")
    cause = "The table lacks a column that --columns names" if options.columns else "The table has no known box columns"
    remedy = (
        "It needs a header. Name its columns as in "
        f"--columns image=file,class=kind,xmin=a,ymin=b,xmax=c,ymax=d. The roles are {', '.join(ROLES)}"
    )
    return Fault(cause, remedy, f"{file.name} begins {show(first)}")


def _check_other_tables(files: Sequence[Path], reading: TableReading) -> None:
    """Refuse to pass over a split's or an image's table only because its header differs from the others'."""
    source, splits = reading.source, set(map(reading.split_of_file, files))
    for file in sorted(set(source.given(*SUFFIXES)).difference(files)):
        is_expected = reading.split_of_file(file) in {"train", "val"} - splits or source.images.with_stem(file.stem)
        if is_expected and any(_ROW_OF_A_BOX.match(line[:400]) for line in parsing.peek(file).splitlines()[:5]):
            remedy = "Give it the same header, or move it out of the data set"
            with reading.problems.at(file):
                reading.ask(Fault("A table seems to hold boxes, but lacks the other tables' columns", remedy))


def _with_decimal_points(rows: Sequence[Row], sides: Sequence[int]) -> Sequence[Row]:
    """Fix decimal commas in the columns `sides`. 20,125 alone could be twenty thousand, but not beside 40,5."""
    if not any(parsing.DECIMAL_COMMA.fullmatch(row.cells[index]) for row in rows for index in sides):
        return rows
    return [
        row._replace(cells=[cell.replace(",", ".") if index in sides else cell for index, cell in enumerate(row.cells)])
        for row in rows
    ]


class _Entry(NamedTuple):
    """A row that has objects, or one of its objects."""

    image: DraftImage
    record: str
    cells: Mapping[str, Any]
    """The values by role."""
    titles: Mapping[str, str]
    """The names of their columns, by role."""
    others: Sequence[tuple[str, Any]]
    """The names and values of the columns that have no role."""


@dataclass
class _Table:
    file: Path
    header: Header
    objects: TableObjects
    images: dict[tuple[str, str], DraftImage] = field(default_factory=dict)
    _without_boxes: list[tuple[DraftImage, str, str]] = field(default_factory=list)
    """The image, place and class of each row that has only a class."""

    def read(self, rows: Sequence[Row]) -> None:
        reading, names, columns = self.objects.reading, self.header.names, self._columns(rows)
        own_split, titles = reading.split_of_file(self.file), {role: names[index] for role, index in columns.items()}
        unread = [index for index in range(len(names)) if index not in columns.values()]
        if (further := further_boxes([names[index] for index in unread])) and len(reading.given.keys() & _SIDES) < 4:
            remedy = "Give each object a row of its own, or to read one box a row name its four columns with --columns"
            reading.ask(Fault("A row seems to hold several boxes", remedy, f"not read: {show(further)}"))
        rows = _with_decimal_points(rows, [index for role, index in columns.items() if role in _SIDES])
        listed = []
        for line, row, _ in rows:
            with reading.problems.at(self.file, record := f"line {line}"):
                if any(row[len(names) :]):
                    sizes = f"{len(row)} values for {len(names)} columns"
                    raise Fault("A row is longer than the header", "Quote the values that hold the separator", sizes)
                cells = self._cells(row, columns)
                image, others = self._image(cells, own_split), [(names[index], row[index]) for index in unread]
                entry = _Entry(image, record, cells, titles, others)
                boxes = csv_cells.objects_in(cells["box"], "bbox", reading.given) if "box" in cells else []
                if boxes:
                    listed.append((entry, boxes))
                elif (has_box(cells) and "box" not in cells) or not is_empty(cells.get("runs")):
                    self._add(entry._replace(cells=cells | {"box": None}) if "box" in cells else entry)
                elif "runs" in cells and any(map(_RUNS.search, row)):
                    raise Fault("A row has run lengths in another column", "Restore its separators and quotes")
                else:
                    # A table of masks has an empty row for each class that an image lacks.
                    self._without_boxes.append((image, record, "" if "runs" in cells else cells.get("class", "")))
        by_word = csv_cells.has_a_class_a_word([(row.cells.get("class", ""), len(boxes)) for row, boxes in listed])
        for entry, boxes in listed:
            with reading.problems.at(self.file, entry.record):
                self._add_listed(entry, boxes, by_word)

    def account_for_rows_without_boxes(self, classes: set[str]) -> None:
        """Count each row without a box as background, or as lost if its class is one of `classes`, which have boxes."""
        problems = self.objects.reading.problems
        for image, record, value in self._without_boxes:
            name = "" if is_empty(value) else table_class(value)
            is_blank = not name or (name not in classes and _NOTHING.fullmatch(column_key(name)))
            if not is_blank and (name in classes or image.objects or name.startswith("[")):
                problems.drop(object_fields.NO_BOX, self.file, record)
                continue
            problems.ledger.pass_over(self.file)
            if not is_blank:
                fault = Fault("A class has no box in any row, so its images are background", "Add any", show(name))
                problems.warn(fault, self.file, record)

    def _columns(self, rows: Sequence[Row]) -> dict[str, int]:
        reading, columns = self.objects.reading, dict(self.header.columns)
        if reading.options.early_rules:  # Those releases read neither masks nor lists of classes.
            columns.pop("runs", None)
            lists = [index for index, name in enumerate(self.header.names) if column_key(name) in CLASS_LISTS]
            if columns.get("class") in lists and "class" not in reading.given:
                del columns["class"]
            return columns
        if "split" in columns:
            if all(is_empty(row.cells[columns["split"]]) for row in rows):
                del columns["split"]
        elif reading.given.get("split") != NO_COLUMN:
            free = [index for index in range(len(self.header.names)) if index not in columns.values()]
            if (index := split_column([row.cells for row in rows], free)) is not None:
                columns["split"] = index
        return columns

    def _cells(self, row: Sequence[str], columns: Mapping[str, int]) -> dict[str, Any]:
        """Return the row's values by role."""
        cells, names = {role: row[index] for role, index in columns.items()}, self.header.names
        if column_key(names[columns["image"]]) in IMAGE_AND_CLASS and "_" in cells["image"]:
            cells["image"], _, own_class = cells["image"].rpartition("_")
            cells.setdefault("class", own_class)
        if cells.get("runs") == "-1":  # SIIM's empty mask.
            cells["runs"] = ""
        flags = SPLIT_FLAGS.get(column_key(names[columns["split"]])) if "split" in columns else None
        if flags and not self.objects.reading.options.early_rules:
            cells["split"] = flags[parsing.flag(cells["split"], "the split")]
        return cells

    def _image(self, cells: Mapping[str, str], own_split: str) -> DraftImage:
        if not (name := cells["image"]):
            raise Fault("A row names no image", "Fill it in, or remove the row")
        split = self.objects.reading.split_of_row(cells["split"], own_split) if "split" in cells else own_split
        sides = (None if is_empty(cells.get(role)) else cells[role] for role in ("image_height", "image_width"))
        size = parsing.image_size(*sides)
        return self.images.setdefault((split, name), DraftImage(self.file, split, (name,), size=size))

    def _add(self, entry: _Entry) -> None:
        image, record, cells, titles, others = entry
        if str(cells.get("class")).casefold() in _NULLS:
            fault = Fault("An object's class is null", "Fill it in, or remove the row", cells["class"])
            self.objects.reading.ask(fault)
        name = table_class(cells["class"]) if "class" in cells else self.objects.without_class(self.file, others)
        self.objects.add(image, DraftObject(record, name), cells, titles)

    def _add_listed(self, row: _Entry, entries: Sequence[dict[str, Any]], by_word: bool) -> None:
        """Add the objects that one cell lists. They share the row's other values."""
        reading, cells, count = self.objects.reading, row.cells, len(entries)
        reading.problems.ledger.see(self.file, count - 1)
        if count > 1 and not is_empty(cells.get("runs")):
            raise Fault("A row has several boxes, and one mask", f"To read the boxes, pass --columns runs={NO_COLUMN}")
        has_own_classes = all(object_fields.class_field(entry, reading.given) for entry in entries)
        shared: list[dict[str, Any]] = [{}] * count
        if "class" in cells and not has_own_classes:
            classes = csv_cells.classes_in(cells["class"], count, by_word)
            shared = [{"class": name} for name in ([cells["class"]] if reading.options.early_rules else classes)]
        for number, (entry, own) in enumerate(zip(entries, shared, strict=True), 1):
            place = row.record if count == 1 else f"{row.record}, object {number}"
            if "{" not in cells["box"]:
                named = {"class": entry["class"]} if "class" in entry else {}
                self._add(row._replace(record=place, cells={**cells, **own, **named, "box": entry["bbox"]}))
            else:
                inherited = {reading.given.get("class", "class"): own["class"]} if own else dict(row.others)
                if "crowd" in cells:
                    inherited["iscrowd"] = cells["crowd"]
                object_fields.add_entry(self.objects, row.image, place, inherited | entry)
