"""One reader per format: `find` lists its label files, and `read` makes a draft of them."""

from pathlib import Path
from types import ModuleType
from typing import get_args

from tpu_detection.data.formats import coco, csv_table, huggingface, labelme, png_masks, voc, yolo
from tpu_detection.data.formats.csv_columns import ROLES
from tpu_detection.data.options import MaskValues, ReadOptions, YoloRows
from tpu_detection.data.pixels.images import IMAGE_SUFFIXES
from tpu_detection.data.reading.discovery import Source, words
from tpu_detection.data.reading.parsing import read_json, read_xml, read_yaml
from tpu_detection.data.reading.problems import Fault, Problems, show

READERS: dict[str, ModuleType] = {
    "coco": coco,
    "yolo": yolo,
    "voc": voc,
    "labelme": labelme,
    "masks": png_masks,
    "csv": csv_table,
    "huggingface": huggingface,
}
"""The readers, in order of preference."""
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_PARSERS = {".json": read_json, ".xml": read_xml, ".yaml": read_yaml, ".yml": read_yaml}


def detect(source: Source, options: ReadOptions, problems: Problems) -> tuple[str, list[Path]]:
    """Return the format of the labels at a path, and their files."""
    if options.format is not None and options.format not in READERS:
        raise Fault("The format is unknown", f"Choose one of {', '.join(READERS)}", show(options.format))
    for name, choices in (("yolo_rows", get_args(YoloRows)), ("mask_values", get_args(MaskValues))):
        if (value := getattr(options, name)) not in (None, *choices):
            raise Fault(f"The value of {name} is unknown", f"Choose one of {', '.join(choices)}", show(value))
    if unknown := [role for role in options.columns or () if role not in ROLES]:
        raise Fault("--columns names an unknown role", f"Choose among {', '.join(ROLES)}", show(unknown[0]))
    names = [options.format] if options.format else list(READERS)
    found = [(name, files) for name in names if (files := READERS[name].find(source, options))]
    if not found:
        raise _no_labels(source, options, problems)
    for other, files in found[1:]:
        cause = f"The labels were read as {found[0][0]}, but there are also {other} labels"
        problems.warn(Fault(cause, f"To read those, pass --format {other}"), files[0])
    return found[0]


def _no_labels(source: Source, options: ReadOptions, problems: Problems) -> Fault:
    if archives := source.given(*_ARCHIVES):
        return Fault("No labels were found outside an archive", "Unpack it, and give that folder", archives[0].name)
    if tables := source.given(*csv_table.SUFFIXES):
        return csv_table.unknown_columns(tables[0], options)
    texts = source.given(".txt", ".tab")[:10]
    if table := next((file for file in texts if csv_table.is_table(file, ReadOptions())), None):
        return Fault("A table of labels is not named as one", "End its name in .csv or .tsv", table.name)
    masks = (file for file in source.given(*IMAGE_SUFFIXES) if {"mask", "masks"} & {*words(file.parent.name)})
    if mask := next((file for file in masks if file.suffix.lower() != ".png"), None):
        cause = "No labels were found, and masks are read only as PNG"
        return Fault(cause, "If these are masks, convert them", str(mask))
    # A label file may be too damaged to recognise.
    for file in source.given(*_PARSERS)[:10]:
        with problems.at(file):
            _PARSERS[file.suffix.lower()](file)
    return Fault(
        f"No {options.format} labels were found" if options.format else "No labels in a known format were found",
        "Export them as COCO JSON, YOLO, Pascal VOC, labelme, PNG instance masks or CSV, and give that folder",
    )
