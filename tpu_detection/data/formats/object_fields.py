"""Objects as records of named fields, in a row of JSON or in a table's cell."""

from collections.abc import Mapping, Sequence
from typing import Any

from tpu_detection.data.formats import coco
from tpu_detection.data.formats.csv_columns import find_fields
from tpu_detection.data.formats.table_objects import TableObjects, has_box, table_class
from tpu_detection.data.formats.table_reading import NO_COLUMN, is_empty
from tpu_detection.data.reading.parsing import EXPORT_AGAIN, as_dict, as_list
from tpu_detection.data.reading.problems import Fault, show
from tpu_detection.data.reading.raw_labels import DEFAULT_CLASS, DraftImage, DraftObject

NO_BOX = Fault("An object without a box was dropped", "Give it its box, or remove it")
_LONGER_NAMES = ("class_name", "category_name", "label_name")
"""The first two releases did not read these names."""
_CLASSES = (
    *("category", "categories", "label", "labels", "category_id", "class", "classes", "class_id", "class_labels"),
    *("name", *_LONGER_NAMES),
)


def box_fields(record: Mapping[str, Any], given: Mapping[str, str]) -> dict[str, str]:
    """Return the box's fields by role. Those with a value win, since Parquet fills absent fields with nulls."""
    filled = [name for name, value in record.items() if value is not None]
    return find_fields(filled, given) or find_fields(list(record), given)


def class_field(entry: Mapping[str, Any], given: Mapping[str, str]) -> str | None:
    fields = [name for name in ([given["class"]] if "class" in given else _CLASSES) if name in entry]
    return next((name for name in fields if entry[name] is not None), fields[0] if fields else None)


def entries(holder: Any, given: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return a record for each object, from a list of objects, a list for each field, or one object's fields."""
    if is_empty(holder):
        return []
    if isinstance(holder, list):
        return [{} if each is None else as_dict(each, "an object") for each in holder]
    names = box_fields(as_dict(holder, "the objects"), given)
    first = next(iter(names.values()), None) or class_field(holder, given)
    values = holder[first] if first else []
    if values is None or values == []:  # Its classes may still show that there are objects.
        classes = holder.get(first := class_field(holder, given))
        if values is None and not isinstance(classes, list) and not is_empty(classes):
            return [holder]
        values = classes if isinstance(classes, list) else []
    elif not isinstance(values, list) or ("box" in names and _is_one_box(values)):
        return [holder]
    return spread_over(holder, len(as_list(values, str(first))), [*names.values(), given.get("class")])


def spread_over(fields: Mapping[str, Any], count: int, required: Sequence[str | None] = ()) -> list[dict[str, Any]]:
    """Make `count` records. Each gets its own item of a list, and shares any other value."""
    records: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, value in fields.items():
        if not isinstance(value, list):
            value = [value] * count
        elif len(value) != count:
            if name in _CLASSES or (value and name in ("segmentation", "iscrowd", *required)):
                raise Fault("A row's lists differ in length", EXPORT_AGAIN, f"{len(value)} of {name}, not {count}")
            continue
        for record, own in zip(records, value, strict=True):
            record[name] = own
    return records


def add_entry(objects: TableObjects, image: DraftImage, record: str, entry: Mapping[str, Any]) -> None:
    """Read the object, or count it as dropped."""
    given, problems = objects.reading.given, objects.reading.problems
    if "original_width" in entry:
        raise Fault("The boxes are Label Studio's own, in percent", "In Label Studio, export as COCO")
    names = box_fields(entry, given)
    if isinstance(inner := entry.get(names.get("box", "")), dict) and inner:  # As in {"bbox": {"xmin": 1, ...}}.
        entry = {name: value for name, value in entry.items() if name != names["box"]} | inner
        names = box_fields(entry, given)
    cells = {role: entry[name] for role, name in names.items()}
    segmentation = coco.read_segmentation(entry.get("segmentation"))
    if not has_box(cells) and not segmentation:
        problems.drop(Fault(NO_BOX.cause, NO_BOX.remedy, f"it has {show(list(entry))}"), image.label_file, record)
        return
    field = class_field(entry, given)
    if field and not (objects.reading.options.early_rules and field in _LONGER_NAMES and "class" not in given):
        name = table_class(entry[field])
        if "class" not in given and (rival := _rival(field, entry)):
            remedy = f"Say which with --columns class={field} or --columns class={rival}"
            objects.reading.ask(Fault("Two fields could be the class", remedy))
    elif given.get("class") == NO_COLUMN:
        name = DEFAULT_CLASS
    elif "class" in given:
        raise Fault("An object lacks the field that --columns names", "Name a field that it has", show(list(entry)))
    else:
        unread = (each for each in entry.items() if each[0] not in names.values())
        name = objects.without_class(image.label_file, unread)
    cells.setdefault("crowd", entry.get("iscrowd"))
    objects.add(image, DraftObject(record, name, segmentation=segmentation), cells, names)


def _rival(field: str, entry: Mapping[str, Any]) -> str | None:
    """Return another field that gives a different class. A number beside a name is taken for its id."""
    alike = (name for name in _CLASSES if type(entry.get(name)) is type(entry[field]))
    return next((name for name in alike if entry[name] != entry[field]), None)


def _is_one_box(values: list[Any]) -> bool:
    return any(isinstance(value, int | float | str) for value in values)
