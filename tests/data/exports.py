"""Writes one set of labels as each labelling tool would, and reads it back in a form that is easy to compare.

Labels are {image name: [(class, (x1, y1, x2, y2)), ...]}, on images of WIDTH by HEIGHT.
"""

import json
import os
import zlib
from xml.sax.saxutils import escape

import numpy as np
import pytest
from PIL import Image

from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.reading.early_reading import EarlyReading
from tpu_detection.errors import InputError

WIDTH, HEIGHT = 64, 48
LABELS = {"a.jpg": [("cat", (4, 6, 24, 36)), ("dog", (30, 8, 60, 20))], "b.jpg": [("dog", (0, 0, 16, 48))]}


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8))


NOISE = noise(0)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = json.dumps(content, indent=1, ensure_ascii=False) if isinstance(content, dict | list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_image(path, image=NOISE, orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, **({"exif": exif} if orientation else {}))
    return path


def save_images(folder, labels=LABELS):
    for name in labels:
        # Each differs from the others, or they would be copies of one image.
        save_image(folder / name, noise(zlib.crc32(os.fsencode("/".join((folder / name).parts[-3:])))))


def corners(box):
    x1, y1, x2, y2 = box
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def classes_of(labels):
    return sorted({name for objects in labels.values() for name, _ in objects})


def coco(labels=LABELS, ids=None):
    ids = ids or {name: key for key, name in enumerate(classes_of(labels), 1)}
    objects = [(key, *item) for key, items in enumerate(labels.values(), 1) for item in items]
    return {
        "images": [
            {"id": key, "file_name": name, "width": WIDTH, "height": HEIGHT} for key, name in enumerate(labels, 1)
        ],
        "categories": [{"id": key, "name": name} for name, key in ids.items()],
        "annotations": [
            {
                "id": key,
                "image_id": image_id,
                "category_id": ids[name],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "segmentation": [corners((x1, y1, x2, y2))],
                "iscrowd": 0,
            }
            for key, (image_id, name, (x1, y1, x2, y2)) in enumerate(objects, 1)
        ],
    }


def write_coco(folder, labels=LABELS, content=None):
    save_images(folder / "images", labels)
    return write(folder / "annotations.json", content or coco(labels))


def write_yolo(folder, labels=LABELS, polygons=True, images="images", texts="labels", config=None):
    classes = classes_of(labels)
    save_images(folder / images, labels)
    for image, objects in labels.items():
        rows = []
        for name, (x1, y1, x2, y2) in objects:
            box = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
            values = np.reshape(corners((x1, y1, x2, y2)) if polygons else box, (-1, 2)) / (WIDTH, HEIGHT)
            rows.append(" ".join([str(classes.index(name)), *(f"{value:.6f}" for value in values.flat)]) + "\n")
        write((folder / texts / image).with_suffix(".txt"), "".join(rows))
    if config != "":
        write(folder / "data.yaml", config or f"train: {images}\nnames: {json.dumps(classes, ensure_ascii=False)}\n")


def voc(image, objects):
    items = "".join(
        f"<object><name>{escape(name)}</name><difficult>0</difficult>\n<bndbox><xmin>{x1 + 1}</xmin>"
        f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, (x1, y1, x2, y2) in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation>\n<filename>{escape(image)}</filename>\n{size}\n{items}</annotation>\n"


def write_voc(folder, labels=LABELS):
    save_images(folder / "JPEGImages", labels)
    for image, objects in labels.items():
        write((folder / "Annotations" / image).with_suffix(".xml"), voc(image, objects))


def shape(label, points, kind="polygon", group=None):
    return {"label": label, "points": np.reshape(points, (-1, 2)).tolist(), "group_id": group, "shape_type": kind}


def labelme(image, shapes):
    return {"shapes": shapes, "imagePath": image, "imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}


def write_labelme(folder, labels=LABELS):
    save_images(folder, labels)
    for image, objects in labels.items():
        shapes = [shape(name, corners(box)) for name, box in objects]
        write((folder / image).with_suffix(".json"), labelme(image, shapes))


def paint(boxes, values=None, dtype=np.uint8):
    ids = np.zeros((HEIGHT, WIDTH), dtype)
    for value, (x1, y1, x2, y2) in zip(values or range(1, len(boxes) + 1), boxes, strict=False):
        ids[y1:y2, x1:x2] = value
    return ids


def write_masks(folder, labels=LABELS):
    save_images(folder / "images", labels)
    for image, objects in labels.items():
        ids = paint([box for _, box in objects])
        save_image((folder / "masks" / image).with_suffix(".png"), Image.fromarray(ids))


WRITERS = {"coco": write_coco, "yolo": write_yolo, "voc": write_voc, "labelme": write_labelme, "masks": write_masks}


def as_read_by(format_name, labels=LABELS):
    """PNG masks carry no class."""
    if format_name != "masks":
        return labels
    return {image: [("object", box) for _, box in objects] for image, objects in labels.items()}


def read(path, **options):
    return read_dataset(path, options=ReadOptions(**options))


def read_early(path, **options):
    """As a run of the first two releases does when it resumes."""
    return read_dataset(path, options=EarlyReading(**options))


def labels_of(dataset, split=None):
    return {
        record.path.name: [
            (part.classes[item.label - 1], tuple(round(value, 3) for value in item.box)) for item in record.annotations
        ]
        for name, part in dataset.splits.items()
        if split in (None, name)
        for record in part.records
    }


def first_record(dataset):
    return next(iter(dataset.splits.values())).records[0]


def warnings_of(dataset):
    return "\n".join(map(str, dataset.problems))


def refusal(path, **options):
    with pytest.raises(InputError) as error:
        read(path, **options)
    return str(error.value)


def assert_mentions(text, *parts):
    assert [part for part in parts if part not in text] == [], text
