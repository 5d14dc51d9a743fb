"""What a table leaves unsaid about its values, such as which four numbers make a box."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tpu_detection.data.images import inspect_image
from tpu_detection.data.reading.discovery import Source
from tpu_detection.data.reading.parsing import class_name
from tpu_detection.data.reading.problems import Fault, Problems
from tpu_detection.data.reading.raw_labels import DraftImage

LIST_ROLES = ("xywh", "xyxy", "cxcywh")
_TOO_MANY_FOR_CHANCE = 20
_OVERHANG = 2


def settle_boxes(
    images: Sequence[DraftImage], columns: Mapping[str, str], name: str, source: Source, problems: Problems
) -> None:
    """Turn each object's four numbers into corners. name: their column. COCO's xywh is the default."""
    role = next((role for role in LIST_ROLES if role in columns), None) or _role_of(images, name, source, problems)
    for item in (item for image in images for item in image.objects):
        if item.box and role != "xyxy":
            x, y, width, height = item.box
            x, y = (x - width / 2, y - height / 2) if role == "cxcywh" else (x, y)
            item.box = x, y, x + width, y + height


def note_fractions(images: Sequence[DraftImage]) -> None:
    edges = [abs(edge) for image in images for item in image.objects for edge in item.box or ()]
    if edges and max(edges) <= 1.5:
        for image in images:
            image.in_fractions = True


def have_their_images_size(images: Sequence[DraftImage], source: Source) -> bool:
    """Whether the first boxes are all as large as their images, though some begin well inside."""
    boxes = [(image, item.box) for image in images[:20] for item in image.objects if item.box]
    return any(min(box[:2]) > _OVERHANG for _, box in boxes) and all(
        _size(image, source) == (round(y2 - y1), round(x2 - x1)) for image, (x1, y1, x2, y2) in boxes
    )


def table_class(value: object) -> str:
    """pandas writes a column of whole numbers as 1.0 once it has a gap."""
    return re.sub(r"^(\d+)\.0$", r"\1", class_name(value, "the class"))


def _role_of(images: Sequence[DraftImage], name: str, source: Source, problems: Problems) -> str:
    boxes = [(image, item.box) for image in images for item in image.objects if item.box]
    if not boxes:
        return "xywh"
    file, ways = images[0].label_file, " or ".join(f"--columns {role}={name}" for role in LIST_ROLES)
    if max(max(box) for _, box in boxes) <= 1.5:
        raise Fault("Boxes in fractions come in several orders", f"Say which with {ways}")
    if not all(box[2] >= box[0] and box[3] >= box[1] for _, box in boxes):
        return "xywh"
    sizes = [(_size(image, source), box) for image, box in boxes[:200]]
    if any(size and max(x + w - size[1], y + h - size[0]) > _OVERHANG for size, (x, y, w, h) in sizes):
        problems.warn(
            Fault("The boxes fit their images only as corners, and were read so", f"To be sure, pass {ways}"), file
        )
        return "xyxy"
    if len(boxes) >= _TOO_MANY_FOR_CHANCE:
        raise Fault("The boxes could be corners, or x, y, width and height", f"Say which with {ways}")
    problems.warn(Fault("The boxes were read as x, y, width and height, but could be corners", f"Pass {ways}"), file)
    return "xywh"


def _size(image: DraftImage, source: Source) -> tuple[int, int] | None:
    try:
        path: Path | None = image.path or source.images.find(image.names[0], image.label_file, image.split)
        return image.size or (inspect_image(path, decode=False).size if path else None)
    except Fault:  # It is reported with the other images' faults.
        return None
