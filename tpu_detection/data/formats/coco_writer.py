"""Write a data set of any format as one clean COCO file."""

import json
import os
from pathlib import Path
from typing import Any, TextIO

from tpu_detection.core.records import Annotation, Split
from tpu_detection.data.dataset import DataSet


def write_coco(dataset: DataSet, file: TextIO, folder: Path) -> None:
    """Write all splits to one file, with each image's name relative to `folder` and its split beside it.

    Images and categories keep their ids unless splits clash over them. Annotations count from 1.
    """
    splits = list(dataset.splits.values())
    records = [(name, record) for name, split in dataset.splits.items() for record in split.records]
    image_ids = [record.image_id for _, record in records]
    if len({key for key in image_ids if isinstance(key, int)}) < len(records):
        image_ids = list(range(1, len(records) + 1))
    category_ids = splits[0].category_ids
    if any(split.category_ids != category_ids for split in splits):
        category_ids = tuple(range(1, len(category_ids) + 1))
    images = [
        {
            "id": image_id,
            "file_name": Path(os.path.relpath(record.path, folder)).as_posix(),
            "width": record.width,
            "height": record.height,
            "split": name,
        }
        for image_id, (name, record) in zip(image_ids, records, strict=True)
    ]
    head = {"info": {}, "licenses": [], "categories": _categories(splits[0], category_ids), "images": images}
    # One annotation at a time: all of them as lists would take several times the data set's memory.
    file.write(json.dumps(head).removesuffix("}") + ', "annotations": [')
    objects = ((key, item) for key, (_, record) in zip(image_ids, records, strict=True) for item in record.annotations)
    for number, (image_id, item) in enumerate(objects, 1):
        entry = {"id": number, "image_id": image_id, "category_id": category_ids[item.label - 1], **_geometry(item)}
        file.write(("\n" if number == 1 else ",\n") + json.dumps(entry))
    file.write("\n]}\n")


def _categories(split: Split, ids: tuple[int, ...]) -> list[dict[str, Any]]:
    shared: dict[str, Any] = {}
    if schema := split.keypoints:
        shared = {"keypoints": schema.names, "skeleton": [[a + 1, b + 1] for a, b in schema.skeleton]}
        shared |= {key: value for key, value in [("flip_idx", schema.flip_order), ("sigmas", schema.sigmas)] if value}
    return [{"id": key, "name": name, **shared} for key, name in zip(ids, split.classes, strict=True)]


def _geometry(item: Annotation) -> dict[str, Any]:
    x1, y1, x2, y2 = item.box
    segmentation = item.segmentation or []
    entry = {
        # Rounding undoes the noise of the subtraction, and nothing else.
        "bbox": [round(value, 9) for value in (x1, y1, x2 - x1, y2 - y1)],
        "area": item.area,
        "iscrowd": int(item.crowd),
        "segmentation": segmentation if isinstance(segmentation, dict) else [flat.tolist() for flat in segmentation],
    }
    if item.keypoints is not None:
        entry["keypoints"] = [value for x, y, state in item.keypoints.tolist() for value in (x, y, int(state))]
        entry["num_keypoints"] = int((item.keypoints[:, 2] > 0).sum())
    return entry
