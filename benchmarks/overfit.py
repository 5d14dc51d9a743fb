"""Show that each task can learn: train on a few images of COCO, and score on the same images.

python benchmarks/overfit.py COCO_FOLDER [box] [mask] [keypoint]
"""

import json
import os
import tempfile
from pathlib import Path

from harness import command_line

import tpu_detection
from tpu_detection.config import parse_config

IMAGES = 4
TASKS = {"box": "fasterrcnn", "mask": "maskrcnn", "keypoint": "keypointrcnn"}
OPTIONS = {
    "min_size": 160,
    "max_size": 224,
    "rpn_pre_nms_top_n_train": 200,
    "rpn_post_nms_top_n_train": 100,
    "rpn_post_nms_top_n_test": 50,
    "box_batch_size_per_image": 32,
    "box_detections_per_img": 10,
}


def write_subset(coco: Path, task: str, folder: Path) -> None:
    """Write a training split of the first images whose objects are all large, and one more image to validate on."""
    labels = "person_keypoints" if task == "keypoint" else "instances"
    document = json.loads((coco / "annotations" / f"{labels}_train2017.json").read_bytes())
    suitable: dict[int, bool] = {}
    for each in document["annotations"]:
        suitable[each["image_id"]] = suitable.get(each["image_id"], True) and each["area"] > 3000
    chosen = sorted(image for image, is_suitable in suitable.items() if is_suitable)
    for split, ids in (("train", chosen[:IMAGES]), ("val", chosen[IMAGES : IMAGES + 1])):
        images = [each for each in document["images"] if each["id"] in ids]
        annotations = [each for each in document["annotations"] if each["image_id"] in ids]
        (folder / split).mkdir()
        (folder / split / "annotations.json").write_text(
            json.dumps(document | {"images": images, "annotations": annotations})
        )
        for image in images:
            os.symlink((coco / "train2017" / image["file_name"]).resolve(), folder / split / image["file_name"])


def main(
    coco: Path,
    tasks: tuple[str, ...] = tuple(TASKS),
    *,
    device: str | None = None,
    steps: int = 400,
    weights_backbone: str = "timm/resnet18.a1_in1k",
) -> None:
    for task in tasks:
        model = {"name": TASKS[task], "backbone": "resnet18", "channels": 48, "options": OPTIONS}
        settings = {
            "model": model | {"weights_backbone": weights_backbone, "trainable_backbone_layers": 1},
            "augment": {"horizontal_flip": 0},
            "train": {"batch_size": 1, "epochs": steps // IMAGES, "eval_every": steps},
            "optimizer": {"name": "adamw", "lr": 1e-3, "clip_norm": 10},
            "schedule": {"warmup_steps": 20},
        }
        with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as out:
            write_subset(coco, task, Path(data))
            tpu_detection.train(data, out, config=parse_config(settings, __file__), device=device)
            metrics = tpu_detection.evaluate(out, data, split="train", device=device)
        print(f"{task}: AP {metrics[f'{task}_ap']:.1f}, AP50 {metrics[f'{task}_ap50']:.1f}", flush=True)


if __name__ == "__main__":
    command_line(main)
