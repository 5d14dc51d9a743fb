"""The categories of a COCO file, and the classes and keypoints that they stand for."""

from pathlib import Path

from tpu_detection.core.class_names import PARENT, shared_name, told_apart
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
    categories = dict(sorted(categories.items(), key=lambda item: (isinstance(item[0], str), item[0])))
    # Categories of one name are numbered by supercategory first, since their ids may differ between splits.
    ordered = sorted(categories, key=lambda key: str(categories[key].get("supercategory")))
    names = told_apart({key: categories[key]["name"] for key in ordered if not _is_parent(key, categories)})
    if 0 in categories and 0 not in names and categories[0]["name"] in map(shared_name, names.values()):
        names[0] = categories[0]["name"] + PARENT
    return {key: category | {"name": names.get(key, category["name"])} for key, category in categories.items()}


def _is_parent(key: int | str, categories: dict[int | str, dict]) -> bool:
    """True if this is the category that Roboflow puts above the others."""
    is_top = key == 0 and categories[key].get("supercategory") in ("none", None)
    parents = (str(each.get("supercategory")).strip() for each in categories.values())
    return is_top and shared_name(categories[key]["name"]) in parents


def class_of(entry: dict, names: dict[int | str, str]) -> tuple[int | str | None, str]:
    if entry.get("category_id") is None and len(names) <= 1:
        return next(iter(names.items()), (None, DEFAULT_CLASS))
    key = parsing.identifier(entry.get("category_id"), "category_id")
    if names and key not in names:
        raise Fault('A category_id is not among the "categories"', EXPORT_AGAIN, f"{show(key)}, of {show([*names])}")
    return key, names.get(key) or parsing.class_name(key, "category_id")


def classes_and_ids(categories: dict[int | str, dict], used: set) -> tuple[list[str], dict[str, int]]:
    """Return the classes and their ids: all categories but an unused background and Roboflow's parent."""
    if not categories:
        ids = {str(key): key for key in sorted(key for key in used if isinstance(key, int))}
        return list(ids), ids
    keys = {
        category["name"]: key
        for key, category in categories.items()
        if key in used
        or not (_is_parent(key, categories) or shared_name(category["name"]).strip("_").lower() == "background")
    }
    return list(keys), {name: key for name, key in keys.items() if isinstance(key, int)}


def schemas(categories: list[dict], count: int) -> list[KeypointSchema]:
    """Return the keypoints of each category that names any, or else `count` numbered ones."""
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
