"""labelme: a JSON file for each image, which lists shapes. Shapes with one label and group_id are one object."""

import base64
import io
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tpu_detection.core.records import Rle
from tpu_detection.core.rle import from_pixels, from_segmentation
from tpu_detection.data import masks
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.images import open_image
from tpu_detection.data.reading import parsing
from tpu_detection.data.reading.discovery import Source, label_files
from tpu_detection.data.reading.keypoints import keypoint_schema
from tpu_detection.data.reading.parsing import EXPORT_AGAIN
from tpu_detection.data.reading.problems import Fault, Problems, show
from tpu_detection.data.reading.raw_labels import Draft, DraftImage, DraftObject, image_names

CIRCLE_POINTS = 64
_SIGNATURE = re.compile(r'"(shapes|shape_type|imagePath|imageData)"\s*:')
_NOT_CLASSES = ("_background_", "__ignore__")
_REGIONS = ("polygon", "rectangle", "circle", "mask", "oriented_rectangle", "rotation", "quadrilateral")
_MARKS = ("point", "points", "line", "linestrip")
_COORDINATES = {"circle": 4, "mask": 4, "point": 2}


class _Shape(NamedTuple):
    record: str
    label: str
    kind: str
    points: np.ndarray
    """The coordinates, as x, y, x, y and so on."""
    group: str | None
    bitmap: object


def find(source: Source, options: ReadOptions) -> list[Path]:
    return label_files(source, ".json", _SIGNATURE)


def read(files: list[Path], source: Source, options: ReadOptions, problems: Problems) -> Draft:
    draft = Draft(images_among=source.images)
    posed: list[tuple[DraftObject, list[_Shape]]] = []
    for file in files:
        with problems.at(file):
            content = parsing.as_dict(parsing.read_json(file), "the file")
            image = _image(content, file, source)
            shapes = _shapes(parsing.as_list(content.get("shapes"), '"shapes"'), file, problems)
            posed += _add_objects(image, shapes, problems)
            draft.images.append(image)
    if names := list(dict.fromkeys(point.label for _, points in posed for point in points)):
        draft.keypoints = keypoint_schema(sorted(names))
        for item, points in posed:
            item.keypoints = np.zeros((len(names), 3))
            for point in points:
                item.keypoints[draft.keypoints.names.index(point.label)] = (*point.points, 2)
    return draft


def _image(content: dict, file: Path, source: Source) -> DraftImage:
    size = parsing.image_size(content.get("imageHeight"), content.get("imageWidth"))
    image = DraftImage(file, source.split_of(file), image_names(file, content.get("imagePath")), size=size)
    if content.get("imageData") and not image.file_among(source.images):
        image.path = file
    return image


def _shapes(entries: list, file: Path, problems: Problems) -> list[_Shape]:
    shapes = []
    problems.ledger.see(file, len(entries))
    for index, entry in enumerate(entries):
        record = f"shapes[{index}]"
        with problems.at(file, record):
            label = parsing.class_name(parsing.as_dict(entry, "the shape").get("label"), "label")
            kind = parsing.class_name(entry.get("shape_type") or "polygon", "shape_type").lower()
            if kind not in _REGIONS + _MARKS:
                raise Fault("A shape_type is unknown", f"Use one of {', '.join(_REGIONS)}", show(kind))
            points = parsing.numbers(entry.get("points"), "points")
            if len(points) % 2 or len(points) != _COORDINATES.get(kind, len(points)):
                detail = f"{len(points)} numbers for {show(kind)}"
                raise Fault("A shape's points do not fit its type", EXPORT_AGAIN, detail)
            group = entry.get("group_id")
            group = None if group in (None, "") else parsing.class_name(group, "group_id").removesuffix(".0")
            if label in _NOT_CLASSES:
                fault = Fault(f"A shape labelled {label} is no object, and was left out", "Relabel it if it is one")
                problems.warn(fault, file, record)
                problems.ledger.pass_over(file)
            else:
                shapes.append(_Shape(record, label, kind, points, group, entry.get("mask")))
    return shapes


def _add_objects(image: DraftImage, shapes: list[_Shape], problems: Problems) -> list[tuple[DraftObject, list[_Shape]]]:
    """Add the image's objects. Return those that have points in their group, with the points."""
    regions: dict[tuple[str, str], list[_Shape]] = defaultdict(list)
    for shape in shapes:
        if shape.kind in _REGIONS:
            regions[shape.label, shape.record if shape.group is None else shape.group].append(shape)
    groups = {group for _, group in regions}
    points = defaultdict(list)
    for shape in shapes:
        if shape.kind == "point" and shape.group in groups:
            points[shape.group].append(shape)
            problems.ledger.pass_over(image.label_file)
        elif shape.kind not in _REGIONS:
            remedy = "Outline the object; to make a point its keypoint, give both one group_id"
            fault = Fault("A shape that encloses nothing was left out", remedy, show(shape.kind))
            problems.drop(fault, image.label_file, shape.record)
    posed = []
    for (_, group), members in regions.items():
        with problems.at(image.label_file, members[0].record):
            image.objects.append(item := _object(members, image.size))
            problems.ledger.pass_over(image.label_file, len(members) - 1)
            if own := points[group]:
                if len({point.label for point in own}) < len(own) or sum(key[1] == group for key in regions) > 1:
                    remedy = "Give each object its own group_id, and each of its points its own label"
                    raise Fault("It is unclear which point is which keypoint", remedy, f"group {group}")
                posed.append((item, own))
    return posed


def _object(shapes: list[_Shape], size: tuple[int, int] | None) -> DraftObject:
    item = DraftObject(shapes[0].record, shapes[0].label)
    polygons = [_outline(shape) for shape in shapes if shape.kind != "mask"]
    bitmaps = [shape for shape in shapes if shape.kind == "mask"]
    if all(shape.kind == "rectangle" for shape in shapes):
        item.box = masks.mask_box(polygons)
    else:
        item.segmentation = _painted(bitmaps, polygons, size) if bitmaps else polygons
    return item


def _outline(shape: _Shape) -> np.ndarray:
    if shape.kind == "rectangle":  # Dragged from any corner.
        return masks.box_polygon(masks.mask_box([shape.points]) if len(shape.points) else (0, 0, 0, 0))
    if shape.kind == "circle":
        centre, on_rim = shape.points.reshape(2, 2)
        angles = np.linspace(0, 2 * math.pi, CIRCLE_POINTS, endpoint=False)
        return (centre + math.dist(centre, on_rim) * np.column_stack([np.cos(angles), np.sin(angles)])).ravel()
    return shape.points


def _painted(bitmaps: list[_Shape], polygons: list[np.ndarray], size: tuple[int, int] | None) -> Rle:
    """Return the union of an object's shapes, where some are PNG patches whose corner is their first point."""
    if size is None:
        raise Fault("A mask shape needs imageHeight and imageWidth", EXPORT_AGAIN)
    pixels = np.zeros(size, dtype=np.uint8)
    for polygon in polygons:
        masks.check_reach(polygon, size)
        if len(polygon) >= 6:
            pixels |= masks.rle_pixels(from_segmentation([polygon], *size))
    for shape in bitmaps:
        try:
            with open_image(io.BytesIO(base64.b64decode(str(shape.bitmap)))) as patch:
                rows, columns = np.nonzero(np.asarray(patch.convert("L")))
        except (Fault, ValueError):
            raise Fault("A mask shape's picture cannot be decoded", EXPORT_AGAIN, show(shape.bitmap)) from None
        columns, rows = columns + int(shape.points[::2].min()), rows + int(shape.points[1::2].min())
        inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
        pixels[rows[inside], columns[inside]] = 1
    return from_pixels(pixels)
