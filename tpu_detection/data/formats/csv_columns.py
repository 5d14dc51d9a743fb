"""Which column of a table holds what, by the names that competitions and tools give them."""

import re
from collections.abc import Mapping, Sequence

from tpu_detection.data.formats.table_values import LIST_ROLES
from tpu_detection.data.reading.problems import Fault, show

_NAMES = {
    "image": "filename file imagename imagefile imagefilename imgname fname imagepath imgpath filepath path image img "
    "imageurl | imageid imgid patientid frame | id name",
    "class": "classname labelname categoryname | class label category species | classid labelid categoryid "
    "classlabel type object name",
    "xmin": "xmin x0 x1 left xtl minx",
    "ymin": "ymin y0 y1 top ytl miny",
    "xmax": "xmax x2 right xbr maxx",
    "ymax": "ymax y2 bottom ybr maxy",
    "cx": "cx xc xcenter centerx xcentre centrex",
    "cy": "cy yc ycenter centery ycentre centrey",
    "x": "x",
    "y": "y",
    "box": "bbox box bboxes boxes boundingbox",
    "w": "w bw boxwidth bboxwidth boxw bboxw | width",
    "h": "h bh boxheight bboxheight boxh bboxh | height",
    "image_width": "imagewidth imgwidth imgw | width",
    "image_height": "imageheight imgheight imgh | height",
    "split": "split subset set",
    "crowd": "iscrowd crowd isgroupof",
    "score": "score confidence conf",
    "angle": "angle rotation theta",
}
"""A role's names, without case or punctuation. Those before a bar win over those after it."""
_GEOMETRIES = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x", "y", "w", "h"),
    ("xmin", "ymin", "w", "h"),
    ("cx", "cy", "w", "h"),
    ("box",),
)
_CORNER_ROLES = {role for geometry in _GEOMETRIES for role in geometry} - {"w", "h", "box"}
ROLES = (*(role for role in _NAMES if role != "box"), *LIST_ROLES)


def find_columns(header: Sequence[str], given: Mapping[str, str]) -> dict[str, int] | None:
    """Each role's column. None for a row that is not the header of a table of boxes."""
    keys = [_key(name) for name in header]
    if any(_key(name) not in keys for name in given.values()):
        return None
    stated = {"box" if role in LIST_ROLES else role: keys.index(_key(name)) for role, name in given.items()}
    corners = [re.sub(r"^b?box", "", key) for key in keys]
    if {"x3", "y3"} <= {*corners} and not stated.keys() & _CORNER_ROLES:
        raise Fault("The table's rows hold polygons, which are not read", "Convert it to COCO", show(list(header)))
    if {"x0", "y0"} <= {*corners}:  # They count from 0.
        corners = [{"x1": "xmax", "y1": "ymax"}.get(key, key) for key in corners]

    def candidates(role: str, taken: Mapping[str, int]) -> list[int]:
        if role in stated:
            return [stated[role]]
        plain = corners if role in _CORNER_ROLES else keys
        free = [index for index in range(len(keys)) if index not in {*taken.values(), *stated.values()}]
        tiers = ([index for index in free if plain[index] in tier.split()] for tier in _NAMES[role].split("|"))
        return next(filter(None, tiers), [])

    # A geometry that the user has named comes first.
    for geometry in sorted(_GEOMETRIES, key=lambda roles: -len(stated.keys() & set(roles))):
        if all(candidates(role, {}) for role in geometry):
            break
    else:
        return None
    columns: dict[str, int] = {}
    for role in (*geometry, "image", "class", "image_width", "image_height", "split", "crowd", "score", "angle"):
        if len(found := candidates(role, columns)) > 1:
            names = [header[index] for index in found]
            raise Fault(
                "Several columns could hold the same thing", f"Name one, as in --columns {role}={names[0]}", show(names)
            )
        if found:
            columns[role] = found[0]
    if "image" not in columns:
        raise Fault("No column names the images", "Name it, as in --columns image=NAME", show(list(header)))
    return columns


def _key(name: str) -> str:
    return re.sub(r"\((px|pixels?)\)|[\W_]", "", name.casefold())
