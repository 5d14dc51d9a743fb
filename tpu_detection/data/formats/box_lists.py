"""Work out what a box's four numbers mean, where a table does not name them."""

import math
from collections.abc import Sequence

from tpu_detection.core.records import Box
from tpu_detection.core.sampling import spread
from tpu_detection.data.formats.csv_columns import LIST_ROLES, column_key
from tpu_detection.data.formats.table_reading import TableReading
from tpu_detection.data.reading.check_objects import OVERHANG, overhang
from tpu_detection.data.reading.problems import Fault
from tpu_detection.data.reading.raw_labels import DraftImage

Placed = tuple[DraftImage, Box]
_SAMPLED_BOXES = 200
_STRAY_SHARE = 0.1
"""Up to this share of the boxes may contradict a reading without ruling it out."""
_IN_WORDS = {
    "xywh": "a corner and a size",
    "xyxy": "two corners",
    "cxcywh": "a centre and a size",
    "yxyx": "two corners with y first",
}


def as_corners(numbers: Box, role: str) -> Box:
    if role == "xyxy":
        return numbers
    if role == "yxyx":
        return numbers[1], numbers[0], numbers[3], numbers[2]
    x, y, width, height = numbers
    x, y = (x - width / 2, y - height / 2) if role == "cxcywh" else (x, y)
    return x, y, x + width, y + height


def around_turned(box: Box, radians: float, aspect: float = 1) -> Box:
    """Return the upright box around a rotated one. `aspect` is the length of a unit of x, in units of y."""
    x1, y1, x2, y2 = box
    if x2 <= x1 or y2 <= y1:  # The later checks report it.
        return box
    cos, sin = (abs(round(function(radians), 12)) for function in (math.cos, math.sin))
    width, height = (x2 - x1) * cos + (y2 - y1) * sin / aspect, (x2 - x1) * sin * aspect + (y2 - y1) * cos
    return as_corners(((x1 + x2) / 2, (y1 + y2) / 2, width, height), "cxcywh")


def fits(box: Box, size: tuple[int, int] | None) -> bool:
    return size is None or overhang(box, size) <= OVERHANG


def role_of_list(column: str, boxes: Sequence[Placed], reading: TableReading) -> str:
    """Return which of LIST_ROLES a column has, as the user, the column's name or its numbers say."""
    if stated := [role for role in LIST_ROLES if role in reading.given]:
        return stated[0]
    key = column_key(column).replace("boxesstring", "xyxy")  # The Global Wheat data set uses this.
    if named := [role for role in LIST_ROLES if key.endswith(role)]:
        return named[0]
    if reading.options.early_rules:
        are_ordered = all(box[2] >= box[0] and box[3] >= box[1] for _, box in boxes)
        return "xyxy" if are_ordered and _share_outside(boxes[:_SAMPLED_BOXES], "xywh", reading) else "xywh"
    roles = LIST_ROLES if any(image.in_fractions for image, _ in boxes) else _possible_roles(boxes, reading)
    if key.endswith("2d") and "xyxy" in roles:  # Gemini's box_2d has y first.
        roles = tuple(dict.fromkeys([*roles, "yxyx"]))
    if len(roles) == 1:
        return roles[0]
    raise Fault(
        f"The boxes could be {', or '.join(_IN_WORDS[role] for role in roles)}",
        f"Say which with {' or '.join(f'--columns {role}={column}' for role in roles)}",
        f"the first is {list(boxes[0][1])}",
        boxes[0][0].label_file,
    )


def check_corners(x: str, y: str, boxes: Sequence[Placed], reading: TableReading) -> None:
    """Check that columns which are called just x and y can be a box's corner, as they are taken to be."""
    file, sample = boxes[0][0].label_file, spread(boxes, _SAMPLED_BOXES)
    if any(image.in_fractions for image, _ in boxes) or _fit_only_as_centres(sample, reading):
        remedy = f"Say which with --columns cx={x},cy={y} or --columns x={x},y={y}"
        reading.ask(Fault("x and y could be a box's centre or its corner", remedy, file=file))


def check_sides(boxes: Sequence[Placed], reading: TableReading) -> None:
    """Refuse boxes that all begin well inside their images and yet are as large as those images."""
    sample = spread(boxes, _SAMPLED_BOXES)
    if any(min(box[:2]) > OVERHANG for _, box in sample) and all(
        reading.size(image) == (round(height), round(width)) for image, (_, _, width, height) in sample
    ):
        remedy = "Name the box's with --columns w=A,h=B"
        raise Fault("Width and height are the image's, and not the box's", remedy, file=boxes[0][0].label_file)


def _possible_roles(boxes: Sequence[Placed], reading: TableReading) -> tuple[str, ...]:
    # A click without a drag has equal corners, so it does not speak against corners.
    sample = spread([(image, box) for image, box in boxes if box[:2] != box[2:]] or boxes, _SAMPLED_BOXES)
    inverted = sum(box[2] <= box[0] or box[3] <= box[1] for _, box in sample) / len(sample)
    as_sizes, as_ends = _share_outside(sample, "xywh", reading), inverted + _share_outside(sample, "xyxy", reading)
    if inverted > _STRAY_SHARE and as_sizes <= as_ends:
        return ("xywh", "cxcywh") if _fit_only_as_centres(sample, reading) else ("xywh",)
    return ("xyxy",) if as_ends <= _STRAY_SHARE < as_sizes - as_ends else ("xywh", "xyxy")


def _fit_only_as_centres(boxes: Sequence[Placed], reading: TableReading) -> bool:
    return _share_outside(boxes, "xywh", reading) > _STRAY_SHARE and not _share_outside(boxes, "cxcywh", reading)


def _share_outside(boxes: Sequence[Placed], role: str, reading: TableReading) -> float:
    return sum(not fits(as_corners(box, role), reading.size(image)) for image, box in boxes) / len(boxes)
