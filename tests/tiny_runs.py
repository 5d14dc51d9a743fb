"""A detector and data small enough to train within a test."""

import json
import os
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch

from tpu_detection.config import parse_config
from tpu_detection.core.records import KeypointSchema
from tpu_detection.data.synthetic import write_shapes
from tpu_detection.models.build import build_model
from tpu_detection.runs.checkpoint import WEIGHTS, Manifest, write_checkpoint
from tpu_detection.storage.location import Location

OPTIONS = {
    "min_size": 64,
    "max_size": 96,
    "rpn_pre_nms_top_n_train": 16,
    "rpn_post_nms_top_n_train": 8,
    "rpn_pre_nms_top_n_test": 16,
    "rpn_post_nms_top_n_test": 8,
    "rpn_batch_size_per_image": 16,
    "box_batch_size_per_image": 8,
    "box_detections_per_img": 4,
}


def tiny_config(name="maskrcnn", **sections):
    model = {"name": name, "backbone": "resnet18", "stages": 3, "channels": 8, "options": OPTIONS}
    settings = {"model": model, "data": {"val_every": 3}, "train": {"epochs": 1, "max_steps": 2}}
    return parse_config(settings, "the test").updated(**sections)


def tiny_shapes(folder, count=9, edit=None, seed=0):
    """Write a small COCO data set of shapes. `edit` may change its document in place."""
    write_shapes(folder, count, size=(64, 96), seed=seed)
    if edit:
        document = json.loads((folder / "annotations.json").read_text())
        edit(document)
        (folder / "annotations.json").write_text(json.dumps(document))
    return folder


def drop_masks(document):
    for annotation in document["annotations"]:
        del annotation["segmentation"]


def add_keypoints(document):
    for category in document["categories"]:
        category["keypoints"] = ["top", "left_side", "right_side"]
    for annotation in document["annotations"]:
        x, y, w, h = annotation["bbox"]
        annotation["keypoints"] = [x + w / 2, y + 1, 2, x + 1, y + h / 2, 2, x + w - 1, y + h / 2, 2]


def logged_losses(run):
    return [row["loss"] for row in map(json.loads, (run / "log.jsonl").read_text().splitlines()) if "loss" in row]


def saved_tensors(run, step):
    files = sorted(run.glob(f"checkpoints/step-{step:08d}/*.safetensors"))
    assert len(files) == 2
    return {key: value for file in files for key, value in safetensors.torch.load_file(file).items()}


def in_new_process(function, *arguments, **environment):
    """Start a process that calls `function`, a top-level function of a test module, with `arguments` as strings."""
    call = f"import runpy, sys; runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}](*sys.argv[1:])"
    return subprocess.Popen(
        [sys.executable, "-c", call, *map(str, arguments)],
        env=os.environ | environment,
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def signal_at_step(step, send):
    """Return a stand-in for `schedule.learning_rate` that calls `send` as step `step`, counted from 1, begins."""
    from tpu_detection.training import schedule

    def learning_rate(config, number, steps_per_epoch, original=schedule.learning_rate):
        if number + 1 == step:
            send()
        return original(config, number, steps_per_epoch)

    return learning_rate


CLASSES = ("=1+1", "猫")


def untrained_run(folder, name):
    torch.manual_seed(0)
    config = tiny_config(name)
    keypoints = KeypointSchema(("a", "b", "c"), skeleton=((0, 1),)) if name == "keypointrcnn" else None
    model = build_model(config, 3, num_keypoints=3, load_weights=False)
    manifest = Manifest(step=0, classes=CLASSES, keypoints=keypoints, config=config)
    write_checkpoint(Location.of(folder), manifest, {WEIGHTS: safetensors.torch.save(model.state_dict())})
    return folder
