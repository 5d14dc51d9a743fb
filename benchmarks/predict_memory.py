"""Measure the peak memory of `tpu-detection predict` for 500 masks on a 4000x3000 image.

python benchmarks/predict_memory.py [--device cpu]
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from harness import command_line, timed
from PIL import Image
from pycocotools import mask as coco_mask

from tpu_detection.config import parse_config
from tpu_detection.models.build import build_model
from tpu_detection.runs.checkpoint import WEIGHTS, Manifest, write_checkpoint
from tpu_detection.storage.location import Location

SIZE = (4000, 3000)


def write_run(folder: Path, masks: int) -> None:
    """Write an untrained ResNet-18 Mask R-CNN that keeps every detection, and fills each box with its mask."""
    options = {"min_size": 256, "max_size": 320, "box_detections_per_img": masks, "box_nms_thresh": 1.0}
    settings = {"model": {"name": "maskrcnn", "backbone": "resnet18", "options": options}}
    config = parse_config(settings, __file__)
    torch.manual_seed(0)
    state = build_model(config, 2, load_weights=False).state_dict()
    state["roi_heads.mask_predictor.mask_fcn_logits.bias"].fill_(1000)
    manifest = Manifest(step=0, classes=("thing",), keypoints=None, config=config)
    write_checkpoint(Location.of(folder), manifest, {WEIGHTS: safetensors.torch.save(state)})


def main(*, device: str = "cpu", masks: int = 500) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_run(Path(folder), masks)
        Image.effect_noise(SIZE, 60).convert("RGB").save(Path(folder, "large.jpg"))
        command = [sys.executable, "-m", "tpu_detection", "predict", "large.jpg", "--checkpoint", "."]
        command += ["--score-threshold", "0", "--device", device]
        seconds = timed(lambda: subprocess.run(command, cwd=folder, check=True))
        (image,) = json.loads(Path(folder, "predictions", "predictions.json").read_text())["images"]
    areas = [int(coco_mask.area(each["mask"])) for each in image["detections"]]
    mean_area = sum(areas) // len(areas)
    # Linux counts in KiB.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"{len(areas)} masks of {mean_area:,} pixels on average: {peak:.2f} GiB, {seconds:.0f} s")


if __name__ == "__main__":
    command_line(main)
