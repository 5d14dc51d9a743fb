"""From a reader's draft to splits of records: find and inspect the images, and number the classes."""

import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from tqdm import tqdm

from tpu_detection.core.class_names import common_spellings, shared_name
from tpu_detection.core.records import Record, Split
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.images import DECODED_IMAGES, ImageInfo, inspect_image
from tpu_detection.data.reading.check_objects import ObjectChecker, turn_upright
from tpu_detection.data.reading.discovery import MISSING, UNSPLIT, FileIndex, Source, path_parts, words
from tpu_detection.data.reading.ledger import is_most, is_much
from tpu_detection.data.reading.losses import check_balance, review_losses
from tpu_detection.data.reading.problems import Fault, Problems, show, show_size
from tpu_detection.data.reading.raw_labels import Draft, DraftImage, DraftObject
from tpu_detection.wording import counted

ImageCheck = Literal["optional", "quick", "decode"]
""""optional" opens an image only if its labels give no size. "quick" does not fully decode large sets."""
_NOT_PHOTOS = {"mask", "masks", "segmentation", "visualization"}
SKIPPED = ", so it was skipped"


def assemble(
    draft: Draft, source: Source, options: ReadOptions, image_check: ImageCheck, problems: Problems
) -> dict[str, Split]:
    images = _settle_splits(draft, source, problems)
    _check_pixels(images)
    if options.early_rules:
        _join_namesakes(draft)
    else:
        _spell_alike(draft, images, source, problems)
    used = {item.name for item in _objects(images)}
    classes = (*dict.fromkeys(draft.classes), *sorted(used.difference(draft.classes)))
    has_keypoints = any(item.keypoints is not None and item.keypoints[:, 2].any() for item in _objects(images))
    schema = draft.keypoints if has_keypoints and options.keypoints is not False else None
    checker = ObjectChecker(
        labels={name: label for label, name in enumerate(classes, 1)},
        keypoint_count=len(schema.names) if schema else 0,
        set_has_masks=any(map(_has_mask, _objects(images))),
        options=options,
        problems=problems,
    )
    records: dict[str, list[Record]] = defaultdict(list)
    owners: dict[tuple[str, Path], DraftImage] = {}
    made: list[tuple[DraftImage, Record]] = []
    infos = _inspect(images, draft.images_among or source.images, image_check)
    for number, (image, info) in enumerate(zip(images, infos, strict=True), 1):
        if isinstance(info, Fault) and image_check == "optional" and image.size:
            info = ImageInfo(image.size, 1)
        if isinstance(info, Fault):
            _bad_image(info, image, options, problems)
            if image.size and not options.skip_bad_images:
                checker.annotations(image, image.size)  # Its labels' faults belong in the same report.
            continue
        if info.pages > 1:
            fault = Fault("Only the first page of a TIFF is read", "Save the others as files, or as bands of one page")
            problems.warn(fault, image.path or image.label_file, f"{info.pages} pages")
        record = _record(image, info, number, checker)
        if image.path and (owner := owners.setdefault((image.split, image.path), image)) is not image:
            detail = f"{image.path} is also {owner.record} of {owner.label_file}"
            fault = Fault("Two sets of labels lead to one image", "Merge them, or restore the other image", detail)
            problems.error(fault, image.label_file, image.record)
        records[image.split].append(record)
        made.append((image, record))
        problems.ledger.accounts[image.label_file].read += len(record.annotations)
    if not source.is_file and not problems.fatal:
        _note_unlabelled(draft, source, problems)
    check_balance(problems)
    review_losses(made, source.path, problems)
    return {
        name: Split(tuple(records[name]), classes, _ids(classes, draft.category_ids.get(name, {})), schema)
        for name in ("train", "val", "test", UNSPLIT)
        if name in records
    }


def _objects(images: list[DraftImage]) -> Iterator[DraftObject]:
    return (item for image in images for item in image.objects)


def _reach(item: DraftObject) -> float:
    if item.box:
        return max(item.box)
    polygons = item.segmentation if isinstance(item.segmentation, list) else ()
    return max((polygon.max(initial=0) for polygon in polygons), default=math.inf)


def _check_pixels(images: list[DraftImage]) -> None:
    objects = list(_objects([image for image in images if not image.in_fractions]))
    if objects and all(_reach(item) <= 2 for item in objects):
        remedy = "This format takes pixels: multiply x by the image's width and y by its height"
        raise Fault("Every box is within two pixels of the corner, as fractions would be", remedy)


def _spell_alike(draft: Draft, images: list[DraftImage], source: Source, problems: Problems) -> None:
    """Give each class the spelling that it has in the first split that knows it."""
    splits = {name: [image for image in images if image.split == name] for name in ("train", "val", "test")}
    names = [{*draft.category_ids.get(key, ()), *(item.name for item in _objects(own))} for key, own in splits.items()]
    respelt, kept = set[str](), set[str]()
    for split, listed, changes in zip(splits, names, common_spellings(names), strict=True):
        respelt |= changes.keys()
        kept |= listed - changes.keys()
        for old, new in sorted(changes.items()):
            fault = Fault("A split spells a class differently, and was read as the first", "If they differ, rename one")
            problems.warn(fault, source.path, f"{show(old)} in {split} is {show(new)}")
        if changes:
            draft.rename(changes, split)
    draft.classes = [name for name in draft.classes if name in kept or name not in respelt]


def _join_namesakes(draft: Draft) -> None:
    changes = {name: shared_name(name) for name in draft.classes}
    for split in {image.split for image in draft.images}:
        draft.rename(changes, split)
    draft.classes = list(changes.values())


def _has_mask(item: DraftObject) -> bool:
    return isinstance(item.segmentation, dict) or any(len(polygon) >= 6 for polygon in item.segmentation or ())


def _settle_splits(draft: Draft, source: Source, problems: Problems) -> list[DraftImage]:
    """Place the images that have no split while others do: in the training set if there is none, or else nowhere."""
    names = {image.split for image in draft.images}
    if names == {UNSPLIT} or UNSPLIT not in names:
        return draft.images
    if "train" in names and len(names) > 2:
        fault = Fault("An image that is in none of the splits was left out", "Add it to train, val or test to use it")
        left_out = [image for image in draft.images if image.split == UNSPLIT]
        for image in left_out:
            problems.drop(fault, image.label_file, image.record, len(image.objects))
        problems.ledger.meant.add(fault.cause)  # These losses are counted here, by image.
        # VOC's own lists leave out a third of its files.
        if (is_most if draft.has_split_lists else is_much)(len(left_out), len(draft.images)):
            detail = f"{len(left_out):,} of {len(draft.images):,}, such as that of {left_out[0].label_file}"
            problems.lose(Fault("Many labelled images are in none of the splits", fault.remedy, detail), source.path)
        return [image for image in draft.images if image.split != UNSPLIT]
    for image in draft.images:
        image.split = "train" if image.split == UNSPLIT else image.split
    draft.category_ids.setdefault("train", draft.category_ids.get(UNSPLIT, {}))
    return draft.images


def _inspect(images: list[DraftImage], index: FileIndex, check: ImageCheck) -> list[ImageInfo | Fault]:
    is_small = check != "optional" and len(images) <= DECODED_IMAGES
    decode = check == "decode" or is_small

    def inspect(image: DraftImage) -> ImageInfo | Fault:
        if image.fault:
            return image.fault
        try:
            image.path = image.file_among(index)
            if image.path is None:
                return index.source.absent_image(image.names[0], f"no such file under {index.source.root}")
            info = inspect_image(image.path, decode=decode, with_pixels=is_small)
            if image.size and not info.has_size(image.size):
                sizes = f"it is {show_size(info.size)}, and the labels are for {show_size(image.size)}"
                cause = "The image's size is not that of its labels or mask"
                raise Fault(cause, "Use the image that was labelled", sizes)
            return info
        except Fault as fault:
            return Fault(fault.cause, fault.remedy, ": ".join(map(str, filter(None, [image.path, fault.detail]))))

    # Decoding releases the interpreter's lock. Parsing headers does not, and threads would slow it.
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = pool.map(inspect, images) if decode else map(inspect, images)
        infos = list(tqdm(results, "Checking images", len(images), leave=False, disable=None, delay=2))
    if 1 < len(images) <= 2 * len(index.files) and all(getattr(each, "cause", None) == MISSING for each in infos):
        remedy = "Rename them so that each label file or row has its image's name"
        details = (f"{image.names[0]}, where the images are named like {index.files[0].name}" for image in images)
        return [Fault("No label's name fits an image that is there", remedy, detail) for detail in details]
    return infos


def _bad_image(fault: Fault, image: DraftImage, options: ReadOptions, problems: Problems) -> None:
    if options.skip_bad_images:
        skipped = Fault(f"{fault.cause}{SKIPPED}", fault.remedy, fault.detail)
        problems.drop(skipped, image.label_file, image.record, len(image.objects))
        problems.ledger.meant.add(skipped.cause)
    else:
        remedy = f"{fault.remedy}, or leave such images out with --skip-bad-images"
        problems.error(Fault(fault.cause, remedy, fault.detail), image.label_file, image.record)


def _note_unlabelled(draft: Draft, source: Source, problems: Problems) -> None:
    """Report unlabelled images: singly beside labelled ones if each has its own label file, and else by folder."""
    paths = {image.path for image in draft.images if image.path}
    folders = {path.parent for path in paths}
    stems = {image.label_file.stem for image in draft.images}
    left_out, bare = defaultdict(list), defaultdict(list)
    for file in (draft.images_among or source.images).files:
        if file in paths or (file.parent in folders and file.stem in stems):
            continue
        if source.is_part and source.path not in file.parents:
            continue
        if draft.images_among and file.parent in folders:
            remedy = "To learn from it as background, give it one without objects"
            problems.warn(Fault("An image without a label file was left out", remedy), file)
            bare[file.parent].append(file.name)
        elif _NOT_PHOTOS.isdisjoint(word for part in file.parts[len(source.root.parts) : -1] for word in words(part)):
            left_out[file.parent].append(file.name)
    if len({image.label_file for image in draft.images}) == len(draft.images):
        labelled = Counter(path.parent for path in paths)
        for folder, names in bare.items():
            if is_most(len(names), total := len(names) + labelled[folder]):
                cause = "Most of a folder's images have no label file, and were left out"
                detail = f"{len(names):,} of {total:,}, such as {names[0]}"
                problems.lose(Fault(cause, "Check that all label files were copied", detail), folder)
    for folder, names in left_out.items():
        fault = Fault("A folder has images that no label names, which were left out", "Label them to use them")
        problems.warn(fault, folder, f"{counted(len(names), 'image')}, such as {names[0]}")


def _record(image: DraftImage, info: ImageInfo, number: int, checker: ObjectChecker) -> Record:
    size = image.size or info.size
    annotations = checker.annotations(image, size)
    if size != info.size:
        annotations = [turn_upright(item, size, info.orientation) for item in annotations]
        fault = Fault("Labels made before the image's EXIF rotation were rotated with it", "See check-data --preview")
        checker.problems.warn(fault, image.label_file, image.record)
    return Record(
        image_id=number if image.image_id is None else image.image_id,
        path=image.path or image.label_file.parent.joinpath(*path_parts(image.names[0])),
        height=info.size[0],
        width=info.size[1],
        annotations=tuple(annotations),
        digests=info.digests,
        thumbnail=info.thumbnail,
    )


def _ids(classes: tuple[str, ...], own: dict[str, int]) -> tuple[int, ...]:
    """Return the split's own category ids, with unused ones for the classes that its file lacks."""
    spare = itertools.count(max(own.values(), default=0) + 1)
    return tuple(own[name] if name in own else next(spare) for name in classes)
