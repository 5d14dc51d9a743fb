"""Check a data set before training on it."""

import io
import itertools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpu_detection.core.records import Record, Split
from tpu_detection.data.dataset import DataSet, survey_dataset
from tpu_detection.data.formats import coco_writer
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.bands import choose_ranges
from tpu_detection.data.pixels.images import load_image, sample_images
from tpu_detection.data.reading.discovery import Source
from tpu_detection.data.reading.merging import chosen_classes
from tpu_detection.data.summary import summarise
from tpu_detection.errors import InputError
from tpu_detection.evaluation.drawing import draw
from tpu_detection.storage.atomic_file import output_file, replacing
from tpu_detection.storage.local_path import local_path
from tpu_detection.storage.ownership import PICTURE_MARK, is_our_picture

PREVIEWS_A_SPLIT = 12

log = logging.getLogger(__name__)


def check_data(
    data: str | os.PathLike[str],
    *,
    options: ReadOptions | None = None,
    write_coco: str | os.PathLike[str] | None = None,
    preview: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Describe a data set, and list every problem in it. The result is what `check-data --json` prints.

    A problem raises no error: `ok` is False if one would stop training.

    write_coco: a file to write all splits to as COCO JSON, if `ok` is True.
    preview: a folder to draw some labelled images in.
    """
    options = options or ReadOptions()
    dataset = survey_dataset(os.fspath(data), options, "decode")
    if dataset.splits:
        (dataset,) = chosen_classes([dataset], options.classes)
    summary = summarise(dataset)
    if preview is not None and dataset.splits:
        _write_previews(dataset, local_path(preview, "preview"))
    if write_coco is not None and summary["ok"]:
        _write_coco(dataset, local_path(write_coco, "write_coco"))
    elif write_coco is not None:
        log.warning("%s was not written: it would lack the records that have errors.", write_coco)
    return summary


def _write_coco(dataset: DataSet, path: Path) -> None:
    source = Source(dataset.path)
    is_input = path.exists() and (
        path.samefile(source.path) if source.is_file else source.root.resolve() in path.resolve().parents
    )
    if is_input:
        raise InputError(f"{path} belongs to the data set, and is never overwritten. Give --write-coco a new file.")
    coco_writer.write_coco(dataset, content := io.StringIO(), path.parent.resolve())
    # Even a file that we wrote may have been corrected since.
    if path.is_file() and path.read_bytes() not in (b"", content.getvalue().encode(errors="backslashreplace")):
        raise InputError(f"{path} holds other labels, and is never overwritten. Give --write-coco a new file.")
    if any(record.path.suffix.lower() == ".json" for split in dataset.splits.values() for record in split.records):
        log.warning("Some images exist only inside labelme files. %s names those, which other tools cannot open.", path)
    with replacing(path) as file:
        file.write(content.getvalue())
    log.info("Wrote %s", path)


def _write_previews(dataset: DataSet, folder: Path) -> None:
    image_folders = {record.path.parent for split in dataset.splits.values() for record in split.records}
    if folder.resolve() in map(Path.resolve, image_folders):
        raise InputError(f"{folder} holds the data set's images. Give --preview a folder of its own.")
    ranges = choose_ranges(sample_images([record.path for record in next(iter(dataset.splits.values())).records]))
    for name, split in dataset.splits.items():
        for number, record in enumerate(_samples(split), 1):
            picture = draw(load_image(record.path, ranges), record.annotations, split.classes, split.keypoints)
            stem = f"{name}_{number:02}_" + re.sub(r"[^\w.-]", "_", record.path.stem)[:50]
            paths = (folder / f"{stem}{f'-{n}' if n > 1 else ''}.jpg" for n in itertools.count(1))
            with output_file(next(path for path in paths if not path.exists() or is_our_picture(path))) as draft:
                picture.save(draft, "JPEG", quality=90, comment=PICTURE_MARK)
    log.info("Drew samples in %s", folder)


def _samples(split: Split) -> Iterator[Record]:
    """Yield images from all over the split, each with the most classes that no earlier one showed."""
    labelled = [record for record in split.records if record.annotations] or split.records
    count = min(PREVIEWS_A_SPLIT, len(labelled))
    shown: set[int] = set()
    for index in range(count):
        stretch = labelled[index * len(labelled) // count : (index + 1) * len(labelled) // count]
        record = max(stretch, key=lambda record: len({item.label for item in record.annotations} - shown))
        shown.update(item.label for item in record.annotations)
        yield record
