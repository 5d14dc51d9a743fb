"""Write detections as a labelled data set, to correct in a labelling tool and train on."""

import filecmp
import json
import logging
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

import numpy as np
import shapely
import yaml
from PIL import Image

from tpu_detection.commands.prediction_files.journal import Entry
from tpu_detection.commands.prediction_files.label_folder import drafting
from tpu_detection.core import rle
from tpu_detection.core.records import Annotation, KeypointSchema, Record, Rle, Split
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.formats.coco_writer import write_coco
from tpu_detection.data.pixels.deep_images import write_bands
from tpu_detection.data.pixels.images import read_stored
from tpu_detection.data.reading.predicted import COCO_FILE, COPIES, copy_name, frame_stems, numbered_stems
from tpu_detection.inference.video import read_video
from tpu_detection.storage.atomic_file import replacing

logger = logging.getLogger(__name__)

LabelFormat = Literal["coco", "yolo"]

_TOLERANCE, _SMALLEST_PART = 0.75, 0.02
"""How many pixels a simplified outline may stray, and the smallest part to keep, as a share of the largest."""


def write_labels(
    out: Path,
    format: LabelFormat,
    entries: Iterable[Entry],
    classes: Sequence[str],
    schema: KeypointSchema | None,
    frame_stride: int | None = None,
) -> int:
    """Write the labels to `out`, with the images in one folder as labelling tools want. Return the number of images.

    frame_stride: take every Nth frame of a video. By default the first of each second is taken.
    """
    # Importers refuse a name that repeats, as "N/A" does in the gaps of COCO's 91 classes.
    names = tuple(dict.fromkeys(classes))
    labels = {label: names.index(name) + 1 for label, name in enumerate(classes, 1)}
    with drafting(out) as draft:
        copies = _Copies(out / COPIES, draft / COPIES)
        images = (
            image
            for entry in entries
            for image in (_frames(entry, out, frame_stride, copies) if "frames" in entry else [_still(entry, copies)])
        )
        records = tuple(
            Record(number, path, entry["height"], entry["width"], tuple(_objects(entry, labels)))
            for number, (path, entry) in enumerate(images, 1)
        )
        split = Split(records, names, tuple(classes.index(name) + 1 for name in names), schema)
        if format == "coco":
            with replacing(draft / COCO_FILE) as file:
                write_coco(DataSet(out, "coco", {"all": split}, (), False, bool(schema)), file, out / COPIES)
        else:
            _write_yolo(split, draft)
    return len(records)


def outlines(mask: Rle) -> list[np.ndarray]:
    """Return a polygon without holes round each part of the mask, largest first. Labelling tools can edit these."""
    pixels, top, left = rle.crop_of(mask)
    rows, edges = np.nonzero(np.diff(np.pad(pixels, ((0, 0), (1, 1))), axis=1))
    strips = shapely.box(edges[::2] + left, rows[::2] + top, edges[1::2] + left, rows[::2] + top + 1)
    parts = sorted(shapely.get_parts(shapely.union_all(strips)), key=lambda part: -part.area) if len(rows) else []
    kept = [shapely.Polygon(part.exterior) for part in parts if part.area >= _SMALLEST_PART * parts[0].area]
    # A tolerance that suits a large object would eat a small one.
    rings = (part.simplify(min(_TOLERANCE, part.area / part.length / 4)).exterior for part in kept)
    return [np.array(ring.coords)[:-1].ravel() for ring in rings]


def _objects(entry: Entry, labels: Mapping[int, int]) -> Iterator[Annotation]:
    for each in entry["detections"]:
        x1, y1, x2, y2 = each["box"]
        polygons = outlines(each["mask"]) if "mask" in each else None
        keypoints = None
        if "keypoints" in each:
            points = np.array(each["keypoints"])
            keypoints = np.where(points[:, 2:] > 0, np.column_stack([points[:, :2], np.full(len(points), 2)]), 0)
        if polygons == [] or x2 <= x1 or y2 <= y1:
            logger.warning("%s: a detection of %r covers no pixel, and gets no label.", entry["path"], each["class"])
            continue
        area = sum(shapely.Polygon(flat.reshape(-1, 2)).area for flat in polygons or ()) or (x2 - x1) * (y2 - y1)
        yield Annotation(labels[each["label"]], (x1, y1, x2, y2), area, polygons, keypoints)


class _Copies:
    """This copies the images under unique stems, since YOLO names each label file after its image's stem."""

    def __init__(self, folder: Path, draft: Path) -> None:
        self._folder, self._draft = folder, draft
        self._taken: set[str] = set()
        self._videos: set[str] = set()

    def video_name(self, original: Path) -> Path:
        """Return the video's path with a unique stem, so that a frame's name tells its video."""
        stem = next(each for each in numbered_stems(original, None) if each.casefold() not in self._videos)
        self._videos.add(stem.casefold())
        return original.with_stem(stem)

    def scratch(self, suffix: str) -> Path:
        """Return where to write an image that has no file of its own, before it is added."""
        return self._draft.with_name(f"image{suffix}")

    def add(self, file: Path, stems: Iterable[str]) -> Path:
        """Copy an image under the first free stem, and return its final path. An identical copy is reused."""
        for stem in stems:
            target = self._folder / copy_name(stem, file)
            if target.stem.casefold() in self._taken:
                continue
            if not target.exists():
                shutil.copyfile(file, self._draft / target.name)
                break
            filecmp.clear_cache()  # It goes by size and time, which two scratch files may share.
            if filecmp.cmp(file, target, shallow=False):
                break
        self._taken.add(target.stem.casefold())
        return target


def _still(entry: Entry, copies: _Copies) -> tuple[Path, Entry]:
    file = original = Path(entry["path"])
    if (page := entry.get("page")) is not None:
        pixels, file = read_stored(original, page), copies.scratch(original.suffix)
        pixels.save(file, "TIFF") if isinstance(pixels, Image.Image) else write_bands(file, pixels)
    return copies.add(file, numbered_stems(original, page)), entry


def _frames(video: Entry, out: Path, stride: int | None, copies: _Copies) -> Iterator[tuple[Path, Entry]]:
    original, file, last_period = Path(video["path"]), copies.scratch(".jpg"), -1
    name = copies.video_name(original)
    with (out / video["lines"]).open() as lines, closing(read_video(original)) as frames:
        # The lines end first, so a video that is cut short is not read up to its fault again.
        for row, (pixels, _) in zip(map(json.loads, lines), frames, strict=False):
            if (period := row["frame"] // stride if stride else math.floor(row["seconds"])) > last_period:
                last_period = period
                Image.fromarray(pixels).save(file, quality=95, subsampling=0)
                size = {"height": pixels.shape[0], "width": pixels.shape[1]}
                yield copies.add(file, frame_stems(name, row["frame"])), video | size | row


def _write_yolo(split: Split, out: Path) -> None:
    texts = {f"labels/{record.path.stem}.txt": "".join(_yolo_rows(record)) for record in split.records}
    config: dict[str, object] = {"path": "./", "train": "train.txt", "names": dict(enumerate(split.classes))}
    if schema := split.keypoints:
        config |= {"kpt_shape": [len(schema.names), 3], "kpt_names": {0: list(schema.names)}}
        config |= {"flip_idx": list(schema.flip_order)} if schema.flip_order else {}
    texts["classes.txt"] = "".join(f"{name}\n" for name in split.classes)
    texts["train.txt"] = "".join(f"./{COPIES}/{record.path.name}\n" for record in split.records)
    texts["data.yaml"] = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    for name, text in texts.items():
        with replacing(out / name) as file:
            file.write(text)


def _yolo_rows(record: Record) -> Iterator[str]:
    extent = record.width, record.height
    for each in record.annotations:
        if isinstance(each.segmentation, list):
            # A row is one polygon, so it goes out to each further part and back along the same line.
            parts = [flat.reshape(-1, 2) for flat in each.segmentation]
            detours = [points for part in parts[1:] for points in (parts[0][:1], part, part[:1])]
            values = np.vstack([parts[0], *detours, *([parts[0][:1]] if detours else [])]) / extent
        else:
            low, high = np.reshape(each.box, (2, 2))
            values = np.array([(low + high) / 2, high - low]) / extent
        numbers = [f"{value:.6f}" for value in values.ravel()]
        for x, y, state in () if each.keypoints is None else each.keypoints / (*extent, 1):
            numbers += [f"{x:.6f}", f"{y:.6f}", f"{state:.0f}"]
        yield f"{each.label - 1} {' '.join(numbers)}\n"
