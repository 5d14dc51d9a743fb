"""Which column of a table holds what, by the names that competitions and tools give them."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from tpu_detection.data.formats.table_reading import NO_COLUMN, is_empty
from tpu_detection.data.reading.discovery import named_split
from tpu_detection.data.reading.problems import Fault, show

IMAGE_AND_CLASS = ("imageidclassid", "imagelabel")
"""Kaggle's columns with values such as a.jpg_2."""
CLASS_LISTS = ("classes", "labels", "categories", "classnames")
SPLIT_FLAGS = {"isvalid": ("train", "val"), "isval": ("train", "val"), "istest": ("train", "test")}
SPLIT_FLAGS |= {"istrain": ("val", "train")}
"""What false and true mean in such a column."""
LIST_ROLES = ("xywh", "xyxy", "cxcywh", "yxyx")
RUN_ROLES = ("runs_down", "runs_across")
ANGLE_ROLES = ("degrees", "radians")
_COLUMN_OF = dict.fromkeys(LIST_ROLES, "box") | dict.fromkeys(RUN_ROLES, "runs") | dict.fromkeys(ANGLE_ROLES, "angle")
"""These roles name a column, and also say how to read it."""
_NAMES = {
    "image": "filename file imagename imagefile imagefilename imgname fname imagepath imgpath filepath path image img "
    f"imageurl | imageid imgid patientid frame | {' '.join(IMAGE_AND_CLASS)} | id name",
    "class": "classname labelname categoryname | class label category species | classid labelid categoryid "
    f"classlabel type object name | {' '.join(CLASS_LISTS)}",
    "xmin": "xmin x0 x1 left xtl minx",
    "ymin": "ymin y0 y1 top ytl miny",
    "xmax": "xmax x2 right xbr maxx",
    "ymax": "ymax y2 bottom ybr maxy",
    "cx": "cx xc xcenter centerx xcentre centrex",
    "cy": "cy yc ycenter centery ycentre centrey",
    "x": "x",
    "y": "y",
    "box": "bbox box bboxes boxes boundingbox | boundingboxes boxesstring "
    + " ".join(prefix + role for prefix in ("", "bbox", "box", "boxes") for role in LIST_ROLES),
    "runs": "encodedpixels rle rlemask maskrle",
    "w": "w bw boxwidth bboxwidth boxw bboxw | width",
    "h": "h bh boxheight bboxheight boxh bboxh | height",
    "image_width": "imagewidth imgwidth imgw | width",
    "image_height": "imageheight imgheight imgh | height",
    "split": f"split subset set | {' '.join(SPLIT_FLAGS)}",
    "crowd": "iscrowd crowd isgroupof",
    "score": "score confidence conf",
    "angle": "angle rotation theta | r rot boxangle bboxangle rotationangle orientation yaw "
    + " ".join(name + unit for name in ("angle", "rotation", "theta") for unit in ("deg", "rad", *ANGLE_ROLES)),
}
"""The column names of each role, without case or punctuation. Names before a bar win over those after it."""
_TIERS = {role: [set(tier.split()) for tier in names.split("|")] for role, names in _NAMES.items()}
_VAGUE_NAMES = {
    "box": {"annotations", "annotation", "objects", "labels", "label"},
    "runs": {"annotation", "annotations", "segmentation", "mask", "masks", "encoding", "pixels"},
}
"""A column with one of these names has the role only if its values fit."""
_LOOKS = {
    "box": re.compile(r"\[\]$|\[?\s*\{|[\[(]\s*[\[(]|[^\d\s]\S*( [\d.]+){4}|([\d.]+[ ,]+){3}[\d.]+\s*[;|]"),
    "runs": re.compile(r"\[?\d+,? +\d[\d, ]*\]?$"),
}
_GEOMETRIES = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x", "y", "w", "h"),
    ("xmin", "ymin", "w", "h"),
    ("cx", "cy", "w", "h"),
    ("box",),
    ("runs",),
)
_CORNER_ROLES = {role for geometry in _GEOMETRIES for role in geometry} - {"w", "h", "box", "runs"}
_NO_CLASS = re.compile(
    r"(unnamed)?\d*|(ann|annotation|object|obj|b?box|track|instance|row|video|sample|rad)?id|index|idx|(b?box)?area|"
    r"source|domain|k?fold|sequence|(video|sequence)frame|notes?|comments?|date(captured)?|time(stamp)?|\w*url|"
    r"licen[cs]e|depth|(is)?(occluded|truncated|difficult)|segmentation|(num|n)(boxes|objects)|"
    r"text|caption|description"
)
_KNOWN_NAMES = {name for role, tiers in _TIERS.items() if role != "class" for tier in tiers for name in tier} - {"name"}
ROLES = (*_NAMES, *_COLUMN_OF, "objects")


def find_columns(
    header: Sequence[str], given: Mapping[str, str], rows: Sequence[Sequence[str]] = ()
) -> dict[str, int] | None:
    """Return each role's column, judged by the header and some rows. Return None if the table lists no objects."""
    keys = [column_key(name) for name in header]
    absent = [name for name in given.values() if name != NO_COLUMN and column_key(name) not in keys]
    # It may be a field of the objects in a cell.
    if not all(any("{" in cell and name in cell for row in rows for cell in row) for name in absent):
        return None
    columns = _find(header, given, rows, ("image", "class", "image_width", "image_height", "split", "runs"))
    if columns and "image" not in columns:
        raise Fault("No column names the images", "Name it, as in --columns image=NAME", show(list(header)))
    return columns


def find_fields(names: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    """Return, by role, the fields that describe one object's box. The result is empty if it has no box."""
    return _fields(tuple(names), tuple(given.items()))


def split_column(rows: Sequence[Sequence[str]], free: Sequence[int]) -> int | None:
    """Return the free column that holds several splits and nothing else, whatever it is called."""
    for index in free:
        splits = {named_split(value) for value in {row[index] for row in rows} if not is_empty(value)}
        if len(splits) > 1 and None not in splits:
            return index
    return None


def further_boxes(names: Sequence[str]) -> list[str]:
    """Return the columns that seem to hold another box in the same row, as xmin2 or w.1 do."""
    sides = {name for role in (*_CORNER_ROLES, "w", "h") for tier in _TIERS[role] for name in tier}
    found = [name for name in names if (key := re.fullmatch(r"(\D+)\d+", column_key(name))) and key[1] in sides]
    is_box = len(found) >= 4 and not all(re.fullmatch(r"[xy]\d+", column_key(name)) for name in found)
    return found if is_box else []


def could_be_class(name: str, value: object) -> bool:
    """True if a column that has no role may hold the class."""
    key = column_key(name)
    if key in _KNOWN_NAMES or _NO_CLASS.fullmatch(key) or is_empty(value):
        return False
    return not re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", str(value))


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    return re.sub(r"\((px|pixels?)\)|[\W_]", "", name.casefold())


@lru_cache(maxsize=256)
def _fields(names: tuple[str, ...], given: tuple[tuple[str, str], ...]) -> dict[str, str]:
    columns = _find(names, dict(given), (), ()) or {}
    return {} if "runs" in columns else {role: names[index] for role, index in columns.items()}


def _find(
    header: Sequence[str], given: Mapping[str, str], rows: Sequence[Sequence[str]], optional: Sequence[str]
) -> dict[str, int] | None:
    keys = [column_key(name) for name in header]
    named = {_COLUMN_OF.get(role, role): column_key(name) for role, name in given.items()}
    stated = {role: keys.index(key) for role, key in named.items() if key in keys}
    corners = [re.sub(r"^b?box", "", key) for key in keys]
    if {"x3", "y3"} <= {*corners} and not stated.keys() & _CORNER_ROLES:
        raise Fault("The table's rows hold polygons, which are not read", "Convert it to COCO", show(list(header)))
    if {"x0", "y0"} <= {*corners}:  # They count from 0.
        corners = [{"x1": "xmax", "y1": "ymax"}.get(key, key) for key in corners]

    def candidates(role: str, taken: Mapping[str, int]) -> list[int]:
        if role in stated:
            return [stated[role]]
        if named.get(role) == NO_COLUMN:
            return []
        plain = corners if role in _CORNER_ROLES else keys
        free = [index for index in range(len(keys)) if index not in {*taken.values(), *stated.values()}]
        found = next(filter(None, ([index for index in free if plain[index] in tier] for tier in _TIERS[role])), [])
        if role not in _VAGUE_NAMES or (found and not taken):
            return found
        vague = found or [index for index in free if keys[index] in _VAGUE_NAMES[role]]
        return [index for index in vague if any(_LOOKS[role].match("".join(row[index : index + 1])) for row in rows)]

    # A geometry that the user has named comes first.
    for geometry in sorted(_GEOMETRIES, key=lambda roles: -len(stated.keys() & set(roles))):
        if all(candidates(role, {}) for role in geometry):
            break
    else:
        return None
    columns: dict[str, int] = {}
    for role in dict.fromkeys([*geometry, *optional, "crowd", "score", "angle"]):
        if len(found := candidates(role, columns)) > 1:
            names = [header[index] for index in found]
            remedy = f"Name one, as in --columns {role}={names[0]}"
            raise Fault("Several columns could hold the same thing", remedy, show(names))
        if found:
            columns[role] = found[0]
    return columns
