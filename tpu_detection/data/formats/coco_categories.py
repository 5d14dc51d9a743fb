"""The categories of a COCO file, and the classes and keypoints that they stand for."""

from pathlib import Path

from tpu_detection.core.records import KeypointSchema
from tpu_detection.data.reading import parsing
from tpu_detection.data.reading.keypoints import keypoint_schema
from tpu_detection.data.reading.parsing import EXPORT_AGAIN, as_dict, as_list
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import DEFAULT_CLASS


def by_id(content: dict, file: Path, problems: Problems) -> dict[int | str, dict]:
    categories: dict[int | str, dict] = {}
    for index, entry in enumerate(as_list(content.get("categories") or [], '"categories"')):
        with problems.at(file, f"categories[{index}]"):
            key = parsing.identifier(as_dict(entry, "the category").get("id"), "id")
            name = parsing.class_name(entry.get("name"), "name")
            if (first := categories.setdefault(key, entry | {"name": name})["name"]) != name:
                raise Fault("Two categories have one id", EXPORT_AGAIN, f"{show(first)} and {show(name)}")
    return dict(sorted(categories.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def class_of(entry: dict, names: dict[int | str, str]) -> tuple[int | str | None, str]:
    if entry.get("category_id") is None and len(names) <= 1:
        return next(iter(names.items()), (None, DEFAULT_CLASS))
    key = parsing.identifier(entry.get("category_id"), "category_id")
    if names and key not in names:
        raise Fault('A category_id is not among the "categories"', EXPORT_AGAIN, f"{show(key)}, of {show([*names])}")
    return key, names.get(key) or parsing.class_name(key, "category_id")


def classes_and_ids(
    categories: dict[int | str, dict], used: set, file: Path, problems: Problems
) -> tuple[list[str], dict[str, int]]:
    """Every category is a class, except an unused background and the parent that Roboflow adds."""
    if not categories:
        ids = {str(key): key for key in sorted(key for key in used if isinstance(key, int))}
        return list(ids), ids
    parents = {str(category.get("supercategory")).strip() for category in categories.values()}
    keys: dict[str, int | str] = {}
    for key, category in categories.items():
        name = category["name"]
        is_parent = key == 0 and name in parents and category.get("supercategory") in ("none", None)
        if key not in used and (is_parent or name.strip("_").lower() == "background"):
            continue
        if keys.setdefault(name, key) != key:
            fault = Fault("Two categories with one name were read as one class", "Rename one to keep them apart")
            problems.warn(fault, file, show(name))
    return list(keys), {name: key for name, key in keys.items() if isinstance(key, int)}


def schemas(categories: list[dict], count: int) -> list[KeypointSchema]:
    """The keypoints of each category that names any, or else `count` numbered ones."""
    return [
        keypoint_schema(
            [parsing.class_name(name, "a keypoint's name") for name in as_list(category["keypoints"], "keypoints")],
            flip_order=category.get("flip_idx"),
            sigmas=category.get("sigmas"),
            skeleton=category.get("skeleton"),
        )
        for category in categories
        if category.get("keypoints")
    ] or [keypoint_schema([str(number) for number in range(1, count + 1)])]
