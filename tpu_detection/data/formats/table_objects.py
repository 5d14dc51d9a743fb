"""Collect the objects of a data set's tables, and resolve what is ambiguous once all have been read."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tpu_detection.core.records import Box
from tpu_detection.data.formats import box_lists, run_lengths
from tpu_detection.data.formats.csv_columns import ANGLE_ROLES, column_key, could_be_class
from tpu_detection.data.formats.table_reading import NO_COLUMN, TableReading, is_empty
from tpu_detection.data.reading import parsing
from tpu_detection.data.reading.problems import Fault, show
from tpu_detection.data.reading.raw_labels import DEFAULT_CLASS, DraftImage, DraftObject

_BOX_ROLES = ("box", "xmin", "x", "cx", "ymin", "y", "cy", "xmax", "ymax", "w", "h")
"""The roles are in the order of a box's numbers."""
_LARGEST_FRACTION = 1.5


def table_class(value: object) -> str:
    """Return a cell's class name. pandas writes 1 as 1.0 in a column that has a gap."""
    return re.sub(r"^(\d+)\.0$", r"\1", parsing.class_name(value, "the class"))


def has_box(cells: Mapping[str, Any]) -> bool:
    """True if a row, given by role, has a box."""
    return not all(is_empty(cells[role]) for role in _BOX_ROLES if role in cells)


class TableObjects:
    def __init__(self, reading: TableReading) -> None:
        self.reading = reading
        self._boxes: dict[tuple[tuple[str, str], ...], list[tuple[DraftImage, DraftObject, Box]]] = defaultdict(list)
        """The boxes are grouped by the roles and names of their columns."""
        self._runs: dict[str, list[tuple[DraftImage, DraftObject, np.ndarray]]] = defaultdict(list)
        self._angles: dict[str, list[tuple[DraftImage, DraftObject, float]]] = defaultdict(list)
        self._class_like: dict[str, Path] = {}
        self._unnamed: Counter[Path] = Counter()
        """How many objects of each file have no class."""
        self._count = 0
        self._scored: set[Path] = set()

    def add(self, image: DraftImage, item: DraftObject, cells: Mapping[str, Any], names: Mapping[str, str]) -> None:
        """Add an object. `cells` has its values and `names` their columns, both by role."""
        if has_box(cells):
            columns = tuple((role, names[role]) for role in _BOX_ROLES if role in cells)
            numbers = _numbers(cells, names)
            self._boxes[columns].append((image, item, numbers))
            if angle := self._angle(cells.get("angle")):
                self._angles[names["angle"]].append((image, item, angle))
        if not is_empty(cells.get("runs")):
            edges = run_lengths.parse_runs(cells["runs"])
            self._runs[names["runs"]].append((image, item, edges))
        if not is_empty(cells.get("score")) and image.label_file not in self._scored:
            self._scored.add(image.label_file)
            fault = Fault("The table has a confidence, but every row was read as a label", "Remove any unsure rows")
            self.reading.problems.warn(fault, image.label_file, names["score"])
        item.crowd = parsing.flag(cells.get("crowd"), "the crowd flag")
        image.objects.append(item)
        self._count += 1

    def without_class(self, file: Path, unread: Iterable[tuple[str, Any]]) -> str:
        """Choose the class of an object without a known class column. `unread` has its other columns and values."""
        self._unnamed[file] += 1
        for name, value in unread:
            if name not in self._class_like and could_be_class(name, value):
                self._class_like[name] = file
        return DEFAULT_CLASS

    def settle(self) -> None:
        """Give each object its corners and mask, or raise the question that the user has to answer."""
        questions = []
        for step in (self._settle_class, self._settle_boxes, self._settle_angles, self._settle_runs):
            try:
                step()
            except Fault as question:
                questions.append(question)
        for other in questions[1:]:
            self.reading.problems.error(other, self.reading.source.path)
        if questions:
            raise questions[0]

    def _angle(self, value: Any) -> float:
        if not is_empty(value) and not self.reading.options.early_rules:
            with suppress(Fault):
                return parsing.number(value, "the angle")
            if re.search(r"\d", str(value)):  # A word, such as "front", turns no box.
                remedy = f"Write a plain number, or pass --columns angle={NO_COLUMN}"
                raise Fault("An angle is not a number", remedy, show(value))
        return 0

    def _settle_class(self) -> None:
        if self._class_like and self.reading.given.get("class") != NO_COLUMN:
            name, file = next(iter(self._class_like.items()))
            cause = f"A column could be the class, or all objects could be of the one class {DEFAULT_CLASS!r}"
            remedy = f"Say which with --columns class={name} or --columns class={NO_COLUMN}"
            self.reading.ask(Fault(cause, remedy, f"not read: {show(list(self._class_like))}", file))
        if 0 < (unnamed := self._unnamed.total()) < self._count:
            remedy = f"Give each its class, or read all as one with --columns class={NO_COLUMN}"
            detail, file = f"{unnamed:,} of {self._count:,}", next(iter(self._unnamed))
            self.reading.ask(Fault("Some objects have no class, though others have", remedy, detail, file))

    def _settle_boxes(self) -> None:
        for columns, boxes in self._boxes.items():
            role = self._role(dict(columns), [(image, numbers) for image, _, numbers in boxes])
            for _, item, numbers in boxes:
                item.box = box_lists.as_corners(numbers, role)

    def _role(self, names: Mapping[str, str], placed: Sequence[box_lists.Placed]) -> str:
        reading = self.reading
        in_pixels = {image.split for image, numbers in placed if max(map(abs, numbers)) > _LARGEST_FRACTION}
        for image, _ in placed:
            image.in_fractions = image.split not in in_pixels
        if "box" in names:
            return box_lists.role_of_list(names["box"], placed, reading)
        if "xmax" in names:
            return "xyxy"
        if "w" not in reading.given:
            box_lists.check_sides(placed, reading)
        if "x" in names and not reading.given.keys() & {"x", "y"}:
            box_lists.check_corners(names["x"], names["y"], placed, reading)
        return "cxcywh" if "cx" in names else "xywh"

    def _settle_angles(self) -> None:
        for column, turned in self._angles.items():
            units = [unit for unit in ANGLE_ROLES if unit in self.reading.given]
            units += [unit for unit in ANGLE_ROLES if column_key(column).endswith((unit, unit[:3]))]
            if not units:
                ways = [*(f"{unit}={column}" for unit in ANGLE_ROLES), f"angle={NO_COLUMN}"]
                raise Fault(
                    "An angle could turn each box about its centre, in degrees or radians, or leave it upright",
                    f"Say which with {' or '.join(f'--columns {way}' for way in ways)}",
                    f"{column} is {turned[0][2]:g} in {turned[0][1].record}",
                    turned[0][0].label_file,
                )
            for image, item, angle in turned:
                height, width = (image.in_fractions and self.reading.size(image)) or (1, 1)
                radians = math.radians(angle) if units[0] == "degrees" else angle
                item.box = item.box and box_lists.around_turned(item.box, radians, width / height)

    def _settle_runs(self) -> None:
        for column, masks in self._runs.items():
            order = run_lengths.order_of_runs(column, [(image, edges) for image, _, edges in masks], self.reading)
            for image, item, edges in masks:
                if size := self.reading.size(image):
                    try:
                        item.segmentation = run_lengths.as_mask(edges, size, order)
                    except Fault as fault:
                        self.reading.problems.error(fault, image.label_file, item.record)
                        image.objects = [each for each in image.objects if each is not item]


def _numbers(cells: Mapping[str, Any], names: Mapping[str, str]) -> Box:
    if "box" not in cells:
        values = [parsing.number(cells[role], names[role]) for role in _BOX_ROLES if role in cells]
    elif len(values := parsing.numbers(cells["box"], names["box"]).tolist()) != 4:
        raise Fault("A box is not a list of four numbers", parsing.EXPORT_AGAIN, show(cells["box"]))
    return values[0], values[1], values[2], values[3]
