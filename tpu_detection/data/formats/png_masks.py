"""A PNG for each image, in which each object or class has its own value or colour, and the background is 0."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

from tpu_detection.core.records import Rle
from tpu_detection.data import masks
from tpu_detection.data.formats.class_masks import ClassMasks, is_class_mask
from tpu_detection.data.formats.mask_values import doubt_about, regions
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.images import open_image, orientation_of, upright
from tpu_detection.data.reading.discovery import LABEL_WORDS, FileIndex, Source, words
from tpu_detection.data.reading.problems import Fault, Problems
from tpu_detection.data.reading.raw_labels import DEFAULT_CLASS, Draft, DraftImage, DraftObject

MAX_INSTANCES = 65_535
_SUFFIX = re.compile(r"[-_. ](masks?|seg|segmentation|instances?|instanceids|labels?|gt)$", re.IGNORECASE)
_FOLDER_WORDS = LABEL_WORDS | {"mask", "masks", "instance", "instances", "segmentation", "gt"}
_INSTANCE_WORDS = {"instance", "instances", "instanceids", "object"}
_VOC_VOID = [224, 224, 192]
_IN_DOUBT = (
    "The masks' values could be objects or classes",
    "If each object has its own value, pass --mask-values objects. If the masks are semantic or binary, pass "
    "--mask-values classes, which makes an object of each separate region",
)


def find(source: Source, options: ReadOptions) -> list[Path]:
    found = [file for file in source.given(".png") if _is_mask(file, source)]
    found = [file for file in found if is_class_mask(file, source) == (options.mask_values == "classes")] or found
    beside = {(file.parent, _SUFFIX.sub("", file.stem)) for file in found if _SUFFIX.search(file.stem)}
    found = [file for file in found if (file.parent, file.stem) not in beside]
    return found if found and len(found) < len(source.images.files) else []


def _is_mask(file: Path, source: Source) -> bool:
    if _SUFFIX.search(file.stem) and source.images.with_stem(_SUFFIX.sub("", file.stem)):
        return True
    # The folder nearest to the file decides, since mask_wearing/images holds photos.
    for folder in map(words, reversed(file.parts[len(source.root.parts) : -1])):
        if not _FOLDER_WORDS.isdisjoint(folder):
            return True
        if not {"image", "images", "img", "imgs"}.isdisjoint(folder):
            return False
    return False


def read(files: list[Path], source: Source, options: ReadOptions, problems: Problems) -> Draft:
    are_classes = options.mask_values == "classes"
    others = sorted(set(source.images.files).difference(files))
    if is_class_mask(files[0], source):  # Instance masks beside them are no photos.
        others = [file for file in others if not (file.suffix.lower() == ".png" and _is_mask(file, source))] or others
    pngs = (file for file in others if file.suffix.lower() == ".png")
    beside = FileIndex(source, (file for file in pngs if is_class_mask(file, source)))
    photos = FileIndex(source, sorted(set(others).difference(beside.files)))
    is_paired = bool(beside.files and photos.files)
    is_open = not (is_paired or options.mask_values or options.early_rules)
    classes = ClassMasks(source) if is_paired or are_classes or is_open else None
    names = classes.names if classes else []
    draft = Draft(classes=names if is_paired or are_classes else [DEFAULT_CLASS])
    draft.images_among = photos if is_paired else FileIndex(source, others)
    values: dict[Path, dict[int, Rle]] = {}
    for file in files:
        image = DraftImage(file, source.split_of(file), tuple(dict.fromkeys([_SUFFIX.sub("", file.stem), file.stem])))
        draft.images.append(image)
        try:
            with open_image(file) as mask:
                ids = _instance_ids(mask)
            instances = _instances(ids)
            labels = [DEFAULT_CLASS] * len(instances)
            if classes and (is_paired or are_classes):
                partner = file if are_classes else beside.find(file.stem, file) or beside.find(image.names[0], file)
                if partner is None:
                    raise Fault("An instance mask has no class mask", "Export it again")
                labels = classes.classes_of(partner, list(instances.values()))
        except Fault as fault:
            image.fault = fault
            continue
        values[file], image.size = instances, (ids.shape[0], ids.shape[1])
        image.objects = [
            DraftObject(f"value {key}", label, None, part)
            for (key, rle), label in zip(instances.items(), labels, strict=True)
            for part in (regions(rle) if are_classes else [rle])
        ]
        problems.ledger.see(file, len(image.objects))
    is_named_for_objects = not _INSTANCE_WORDS.isdisjoint([*words(files[0].parent.name), *words(files[0].stem)])
    if are_classes and len(names) <= 1 and len({key for own in values.values() for key in own}) == 1:
        draft.classes = names or [DEFAULT_CLASS]  # A binary mask's 255 is not an index into a list of classes.
        for item in (item for image in draft.images for item in image.objects):
            item.name = draft.classes[0]
    elif (is_paired or are_classes) and not names:
        remedy = "List them in class_names.txt, or rename with --classes"
        problems.warn(Fault("The class masks' values have no names", remedy), (beside.files or files)[0].parent)
    elif is_open and is_class_mask(files[0], source):
        problems.error(Fault(*_IN_DOUBT, "their folder is named for classes"), files[0])
    elif is_open and not is_named_for_objects and (doubt := doubt_about(values, names)):
        problems.error(Fault(*_IN_DOUBT, doubt[0]), doubt[1])
    return draft


def _instance_ids(mask: Image.Image) -> np.ndarray:
    if mask.format == "JPEG":
        raise Fault("The mask is a JPEG, which blurs the values", "Export it as a real PNG")
    mask = upright(mask, orientation_of(mask))
    if mask.mode == "P":
        ids = np.asarray(mask)
        is_voc = (mask.getpalette() or [])[765:] == _VOC_VOID
        return np.where(ids == 255, 0, ids) if is_voc else ids
    if len(mask.getbands()) == 1:
        return np.asarray(mask)
    pixels = np.asarray(mask.convert("RGBA"))
    colours = pixels.view(">u4")[..., 0] >> 8
    if pixels[..., 3].all():
        return colours
    return np.where(pixels[..., 3] > 0, colours + 1, 0)  # On a clear background, black is an object too.


def _instances(ids: np.ndarray) -> dict[int, Rle]:
    remedy = "Save it with one flat value an object, and resize it only by nearest neighbour"
    if ids.dtype.itemsize > 2 and (count := len(np.unique(ids))) > MAX_INSTANCES:
        raise Fault(f"The mask has more than {MAX_INSTANCES:,} values", remedy, f"{count:,}")
    instances = masks.encode_instances(ids)
    # Smoothing leaves a few pixels of each value in between, strewn along the edges.
    if len(instances) >= 16 and sum(map(_is_strewn, instances.values())) > len(instances) / 2:
        raise Fault("The mask looks smoothed, or like a photo", remedy, f"{len(instances):,} scattered values")
    return instances


def _is_strewn(rle: Rle) -> bool:
    x1, y1, x2, y2 = masks.mask_box(rle)
    box_area = (x2 - x1) * (y2 - y1)
    return masks.mask_area(rle, *rle["size"]) < max(4, min(0.05 * box_area, max(x2 - x1, y2 - y1)))
