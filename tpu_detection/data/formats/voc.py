"""Pascal VOC: an XML file for each image, as VOC itself, labelImg, CVAT and Roboflow write it."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from tpu_detection.core.records import Box
from tpu_detection.data.formats.box_lists import around_turned
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading import parsing
from tpu_detection.data.reading.discovery import SPLIT_WORDS, UNSPLIT, Source, fold, label_files, path_parts
from tpu_detection.data.reading.problems import Fault, Problems
from tpu_detection.data.reading.raw_labels import Draft, DraftImage, DraftObject, image_names

_SIGNATURE = re.compile(r"<(\w+:)?annotation[\s>]")


def find(source: Source, options: ReadOptions) -> list[Path]:
    return label_files(source, ".xml", _SIGNATURE)


def read(files: list[Path], source: Source, options: ReadOptions, problems: Problems) -> Draft:
    draft = Draft(images_among=source.images)
    listed = {} if source.is_file else _listed_splits(files, source, problems)
    draft.has_split_lists = bool(listed)
    for file in files:
        with problems.at(file):
            root = parsing.read_xml(file)
            if root.tag != "annotation":
                raise Fault("The file is not a VOC annotation", "Move it away", f"its root is <{root.tag}>")
            image = DraftImage(
                label_file=file,
                split=listed.get(file) or source.split_of(file),
                names=image_names(file, _text(root, "filename"), _text(root, "path")),
                size=parsing.image_size(_text(root, "size/height"), _text(root, "size/width")),
            )
            boxes, has_edges = _boxes(root, options), _is_from_cvat(root)
            problems.ledger.see(file, len(boxes))
            for number, (element, box) in enumerate(boxes, 1):
                with problems.at(file, f"object {number}"):
                    item = _object(element, box, f"object {number}", has_edges)
                    if item.box and (degrees := _rotation(element)) and not options.early_rules:
                        item.box = around_turned(item.box, math.radians(degrees))
                    image.objects.append(item)
            draft.images.append(image)
    return draft


def from_pixel_numbers(box: Box) -> Box:
    """Convert VOC's first and last pixel, counted from 1, to edges. Tools that count from 0 write 0 at the edge."""
    x1, y1, x2, y2 = box
    return x1 - 1 if x1 >= 1 else min(x1, 0), y1 - 1 if y1 >= 1 else min(y1, 0), x2, y2


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _is_from_cvat(root: Element) -> bool:
    """True if CVAT wrote the file. It gives a box's edges, counted from 0."""
    return (
        _text(root, "source/annotation") in ("Unknown", "CVAT") or root.find("object/attributes/attribute") is not None
    )


def _rotation(element: Element) -> float:
    """Return the degrees that CVAT writes as an attribute beside the unrotated rectangle."""
    found = (each for each in element.findall("attributes/attribute") if _text(each, "name") == "rotation")
    return next((parsing.number(_text(each, "value") or 0, "rotation") for each in found), 0)


def _boxes(root: Element, options: ReadOptions) -> list[tuple[Element, Element]]:
    """Pair each object with each of its boxes. Converters wrap the objects in a list, or give one several boxes."""
    if options.early_rules:
        return [(each, box) for each in root.findall("object") for box in (each.findall("bndbox") or [each])[:1]]
    objects = (each for each in root.iter() if each.tag.lower() == "object")
    return [(each, box) for each in objects for box in each.findall("bndbox") or [each]]


def _object(element: Element, box: Element, record: str, has_edges: bool) -> DraftObject:
    item = DraftObject(record, parsing.class_name(_text(element, "name"), "<name>"))
    item.crowd = parsing.flag(_text(element, "difficult"), "<difficult>")
    tags = ("xmin", "ymin", "xmax", "ymax")
    x1, y1, x2, y2 = (parsing.number(_text(box, tag), f"<{tag}>") for tag in tags)
    item.box = (x1, y1, x2, y2) if has_edges else from_pixel_numbers((x1, y1, x2, y2))
    if outline := [point.text for point in element.findall("polygon/*") if re.fullmatch(r"[xy]\d+", point.tag)]:
        item.segmentation = [parsing.numbers(outline, "<polygon>")]
    return item


def _listed_splits(files: list[Path], source: Source, problems: Problems) -> dict[Path, str]:
    """Read the splits from ImageSets/Main. Each folder that has one, such as VOC2007, has its own splits."""
    ranks = {"trainval": "train", **SPLIT_WORDS}  # Later lists win, which takes val out of trainval.
    listings = [
        file
        for file in source.nearby(".txt")
        if fold(file.stem) in ranks and [*map(fold, file.parts[-3:-1])] == ["imagesets", "main"]
    ]
    splits: dict[Path, str] = {}
    origins: dict[Path, str] = {}
    for listing in sorted(listings, key=lambda file: [*ranks].index(fold(file.stem))):
        home, name = listing.parents[2], fold(listing.stem)
        own = [file for file in files if home in file.parents]
        by_key = {fold(file.stem): file for file in own}
        by_key |= {fold("/".join(file.with_suffix("").parts[len(home.parts) + 1 :])): file for file in own}
        with problems.at(listing):
            for number, line in parsing.read_lines(listing):
                key = fold("/".join(path_parts(line)))
                if not (file := by_key.get(key) or by_key.get(key.rpartition(".")[0])):
                    fault = Fault("A listed image has no XML file, and was left out", "Restore that file", line)
                    problems.warn(fault, listing, f"line {number}")
                    continue
                if splits.get(file, UNSPLIT) not in (UNSPLIT, ranks[name]) and origins[file] != "trainval":
                    fault = Fault("An image is listed in two splits, and was kept in this one", "List it once", line)
                    problems.warn(fault, listing, f"line {number}")
                splits[file], origins[file] = ranks[name], name
    return splits
