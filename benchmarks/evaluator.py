"""Time the metrics against pycocotools, on generated files the size of COCO val2017.

python benchmarks/evaluator.py [--images 5000]
"""

import contextlib
import io
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import command_line
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tpu_detection.config import Task
from tpu_detection.data.dataset import read_dataset
from tpu_detection.evaluation.metrics import score, xywh
from tpu_detection.evaluation.results import read_results

HEIGHT, WIDTH = 480, 640
ANGLES = np.linspace(0, 2 * np.pi, 17, endpoint=False)
# val2017 has 36,781 objects, 11,004 of them people, in 5,000 images.
TASKS: dict[Task, dict[str, Any]] = {
    "box": {"iou_type": "bbox", "field": "bbox", "classes": 80, "objects": 7.36},
    "mask": {"iou_type": "segm", "field": "segmentation", "classes": 80, "objects": 7.36},
    "keypoint": {"iou_type": "keypoints", "field": "keypoints", "classes": 1, "objects": 2.2},
}
DETECTIONS_AN_OBJECT = 5


def shape(outline: np.ndarray, field: str, compress: bool) -> list | dict:
    if field == "bbox":
        return xywh((*outline.min(axis=0), *outline.max(axis=0)))
    if field == "keypoints":
        return np.column_stack([outline, np.full(len(outline), 2)]).ravel().tolist()
    polygons = [outline.ravel().tolist()]
    if not compress:
        return polygons
    (mask,) = coco_mask.frPyObjects(polygons, HEIGHT, WIDTH)
    return mask | {"counts": mask["counts"].decode()}


def generate(folder: Path, images: int, field: str, classes: int, objects: float) -> tuple[Path, Path]:
    random = np.random.default_rng(0)
    annotations: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    for image_id in range(1, images + 1):
        labels = random.integers(1, classes + 1, 3)
        for _ in range(random.poisson(objects)):
            radii = np.exp(random.uniform(np.log(6), np.log(150))) * random.uniform(0.6, 1, 2)
            centre = random.uniform(radii, (WIDTH, HEIGHT) - radii)
            outline = (centre + radii * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])).round(2)
            ids = {"image_id": image_id, "category_id": int(random.choice(labels))}
            annotations.append(
                ids
                | {"id": len(annotations) + 1, "area": np.pi * radii.prod(), "num_keypoints": len(ANGLES)}
                | {"iscrowd": int(random.random() < 0.01), "bbox": shape(outline, "bbox", False)}
                | {field: shape(outline, field, False)}
            )
            for error in random.uniform(0, 0.5, DETECTIONS_AN_OBJECT):
                moved = (outline + error * radii * random.normal(size=2)).round(3)
                results.append(ids | {"score": 1 - 2 * error, field: shape(moved, field, True)})
                if random.random() < 0.25:
                    results[-1]["category_id"] = int(random.integers(1, classes + 1))
    names = {"keypoints": [f"point {i}" for i in range(len(ANGLES))]} if field == "keypoints" else {}
    truth = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "height": HEIGHT, "width": WIDTH} for i in range(1, images + 1)],
        "categories": [{"id": i, "name": f"class {i}", **names} for i in range(1, classes + 1)],
        "annotations": annotations,
    }
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "results.json").write_text(json.dumps(results))
    return folder / "truth.json", folder / "results.json"


def ours(truth: Path, results: Path, task: Task) -> tuple[float, float, float]:
    """Return the seconds to read, the seconds to score, and the AP."""
    start = time.perf_counter()
    (split,) = read_dataset(truth, need_images=False).splits.values()
    detections = read_results(results, split)
    read = time.perf_counter()
    ap = score(split, detections, [task]).summary[f"{task}_ap"]
    return read - start, time.perf_counter() - read, ap


def reference(truth: Path, results: Path, iou_type: str) -> tuple[float, float, float]:
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        coco = COCO(truth)
        evaluator = COCOeval(coco, coco.loadRes(str(results)), iou_type)
        read = time.perf_counter()
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return read - start, time.perf_counter() - read, 100 * evaluator.stats[0]


def main(*, images: int = 5000) -> None:
    for task, kind in TASKS.items():
        with tempfile.TemporaryDirectory() as folder:
            files = generate(Path(folder), images, kind["field"], kind["classes"], kind["objects"])
            read, scored, ap = ours(*files, task)
            their_read, their_scored, their_ap = reference(*files, kind["iou_type"])
        print(
            f"{task}: scoring {scored:.1f} s against {their_scored:.1f} s ({their_scored / scored:.1f}x), "
            f"reading {read:.1f} s against {their_read:.1f} s, "
            f"AP {ap:.2f} differs by {abs(ap - their_ap):.0e}",
            flush=True,
        )


if __name__ == "__main__":
    command_line(main)
