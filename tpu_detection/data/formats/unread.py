"""Formats that are not read, recognised so that the message can name the export to choose instead."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tpu_detection.core.sampling import spread
from tpu_detection.data.reading.discovery import Source
from tpu_detection.data.reading.parsing import peek
from tpu_detection.data.reading.problems import Fault

_SAMPLED_FILES = 30
_NUMBER = r"-?[\d.]+"
_CONVERT = "Convert it to COCO, for example with Datumaro or FiftyOne"


class _Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    pattern: str
    """A pattern that the file's name or first bytes match."""
    remedy: str


_FORMATS = (
    _Format(
        "VIA's own format", (".json", ".csv"), r"shape_attributes|_via_", "In VIA, choose Export Annotations as COCO"
    ),
    _Format("CVAT's own XML", (".xml",), r"<annotations>[\s\S]*<(image|track|meta)\b", "In CVAT, export as COCO 1.0"),
    _Format(
        "Label Studio's own format",
        (".json", ".csv"),
        r"from_name|rectanglelabels|polygonlabels|brushlabels",
        "In Label Studio, export as COCO or YOLO with images",
    ),
    _Format("Cityscapes' format", (".png", ".json"), r"_gt(Fine|Coarse)_|\"imgHeight\"", _CONVERT),
    _Format("Datumaro's own format", (".json",), r'"dm_format_version"|"label_id"', "In CVAT, export as COCO 1.0"),
    _Format("Supervisely's format", (".json",), r'"classTitle"', "In Supervisely, export to COCO"),
    _Format("Labelbox's format", (".json", ".ndjson"), r'"data_row"|"Labeled Data"', "Convert it to COCO"),
    _Format("BDD100K's format", (".json",), r'"box2d"', "Convert it with BDD100K's to_coco tool"),
    _Format("Create ML's format", (".json",), r'"coordinates"\s*:\s*{', "Export as COCO or YOLO"),
    _Format("VoTT's format", (".json", ".vott"), r'"boundingBox"', "In VoTT, export as Pascal VOC"),
    _Format("COCO's panoptic format", (".json",), r'"segments_info"', "Give the instances_*.json files"),
    _Format("COCO's format for captions", (".json",), r'"image_id"[^{}]*"caption"', "Give the instances_*.json files"),
    _Format(
        "COCO's format for a model's results",
        (".json",),
        r'\A.*\n\s*\[\s*{[^{}]*"image_id"',
        "Give the labelled set's COCO file, which also lists the images",
    ),
    _Format("roLabelImg's format", (".xml",), r"<robndbox>", "Export the boxes' corners as YOLO or COCO polygons"),
    _Format("LabelMe's old XML", (".xml",), r"<polygon>[\s\S]*<pt>", "In CVAT, export as COCO 1.0"),
    _Format("Colabeler's own XML", (".xml",), r"<outputs>[\s\S]*<item>", "In Colabeler, export as Pascal VOC"),
    _Format("dlib's format", (".xml",), r"<dataset>[\s\S]*<box top=", _CONVERT),
    _Format("V7 Darwin's format", (".json",), r'darwin[-_]json|"bounding_box"\s*:\s*{', "In V7, export as COCO"),
    _Format("Edge Impulse's format", (".labels", ".json"), r'"boundingBoxes"', _CONVERT),
    _Format("SageMaker's format", (".manifest", ".jsonl", ".json"), r'"source-ref"', _CONVERT),
    _Format("Vertex AI's format", (".jsonl",), r'"imageGcsUri"', _CONVERT),
    _Format("CrowdHuman's format", (".odgt",), r'"gtboxes"', _CONVERT),
    _Format("PASCAL's old text format", (".txt",), r"PASCAL Annotation Version", "Give the masks, or convert to COCO"),
    _Format("ICDAR's format", (".txt",), r"^(-?\d+, ?){8}[^\d\s,.-]", _CONVERT),
    _Format("GeoJSON", (".geojson", ".json"), r'"FeatureCollection"', "Convert it to COCO, in pixels"),
    _Format("DOTA's format", (".txt",), rf"^({_NUMBER} +){{8}}[A-Za-z][\w-]*( +\d)?\s*$", _CONVERT),
    _Format("KITTI's format", (".txt",), rf"^[A-Za-z]\w*( +{_NUMBER}){{14,15}}\s*$", _CONVERT),
    _Format("VisDrone's format", (".txt",), r"^(-?\d+,){7}\d+,?\s*$", "Convert it to YOLO or COCO"),
    _Format("MOT's format", (".txt",), rf"^\d+,({_NUMBER},){{7,8}}{_NUMBER}\s*$", _CONVERT),
    _Format("WIDER FACE's format", (".txt",), r"\.jpg\s+\d+\s+(\d+ ){9}", _CONVERT),
    _Format("Keras YOLO's format", (".txt",), r"\.(jpe?g|png) (\d+,){4}\d+", "Export as COCO or YOLO"),
    _Format("OIDv4's format", (".txt",), rf"^[A-Za-z][\w ]*( +{_NUMBER}){{3}} \d\d[\d.]*\s*$", _CONVERT),
    _Format("class masks without instances", (".txt",), r"\Alabelmap\.txt", "In CVAT, export as COCO 1.0"),
    _Format("TensorFlow's records", (".tfrecord", ".record"), "", "Export as COCO or YOLO"),
    _Format("a spreadsheet", (".xlsx", ".xls", ".ods"), "", "Save it as CSV UTF-8"),
    _Format(
        "a saved Hugging Face data set", (".arrow",), "", "Write it with to_parquet, or pass it to train in Python"
    ),
)


def recognise(source: Source, suspects: Sequence[Path]) -> tuple[Fault, Path] | None:
    """Return advice on a known but unsupported format, and the file that shows it. Without suspects, search all."""
    suffixes = dict.fromkeys(suffix for each in _FORMATS for suffix in each.suffixes)
    groups = [suspects] if suspects else [source.given(suffix) for suffix in suffixes]
    return recognise_among([file for files in groups for file in spread(files, _SAMPLED_FILES)])


def recognise_among(files: Sequence[Path]) -> tuple[Fault, Path] | None:
    heads = {file: f"{file.name}\n{peek(file)}" for file in files}
    for each in _FORMATS:
        for file, head in heads.items():
            if file.suffix.lower() in each.suffixes and re.search(each.pattern, head, re.MULTILINE):
                return Fault(f"The labels are in {each.name}, which is not read", each.remedy), file
    return None
