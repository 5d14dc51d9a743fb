"""Small labelled splits and detections for the evaluation tests."""

import dataclasses
from pathlib import Path

import numpy as np

from tpu_detection.core import rle
from tpu_detection.core.records import Annotation, Detection, Record, Split

HEIGHT, WIDTH = 60, 80


def thing(label, x, y, side=10, **fields):
    outline = np.array([x, y, x + side, y, x + side, y + side, x, y + side], float)
    return dataclasses.replace(Annotation(label, (x, y, x + side, y + side), side * side, [outline]), **fields)


def found(label, x, y, side=10, score=0.9, **fields):
    truth = thing(label, x, y, side)
    mask = rle.from_segmentation(truth.segmentation, HEIGHT, WIDTH)
    return dataclasses.replace(Detection(label, truth.box, score, mask), **fields)


def split_of(objects_by_id, classes=("cat", "dog"), category_ids=(17, 90), keypoints=None):
    records = tuple(
        Record(image_id, Path(f"images/photo_{image_id}.jpg"), HEIGHT, WIDTH, tuple(objects))
        for image_id, objects in objects_by_id.items()
    )
    return Split(records, classes, category_ids, keypoints)
