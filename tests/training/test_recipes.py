"""Every shipped COCO recipe runs, on small images and from random weights."""

import json
import re
from collections import Counter

import pytest

from tests.families import small_options
from tests.tiny_runs import logged_losses, tiny_shapes
from tpu_detection import load_config, train
from tpu_detection.config import shipped_configs
from tpu_detection.data.for_training import Needs, from_files
from tpu_detection.runtime.batch_layout import images_per_chip
from tpu_detection.runtime.offline.chips import parse_slice

RECIPES = [name for name, path in shipped_configs().items() if path.parent.name == "coco"]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_suits_its_slice_and_says_that_it_is_unproven(name):
    config = load_config(name)
    assert images_per_chip(config, parse_slice(config.tpu)[1]) >= 2
    assert re.search(r"\bnot (been )?reproduced", shipped_configs()[name].read_text(), re.IGNORECASE)


def as_people(document):
    """Give each object COCO's 17 keypoints. In every third image, too few of them are visible for the recipe."""
    document["categories"] = [{"id": 1, "name": "person", "keypoints": [f"joint {each}" for each in range(17)]}]
    for each in document["annotations"]:
        (x, y, width, height), visible = each["bbox"], 17 if each["image_id"] % 3 else 2
        points = [[x + width * step / 17, y + height / 2, 2] if step < visible else [0, 0, 0] for step in range(17)]
        each |= {"category_id": 1, "num_keypoints": visible, "keypoints": [value for row in points for value in row]}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_takes_a_few_steps(name, tmp_path):
    config = load_config(name)
    untrained = {"weights_backbone": None, "trainable_backbone_layers": None, "num_classes": None}
    config = config.updated(
        model=untrained | {"options": small_options(config.model.name)},
        augment={"large_scale_jitter": config.augment.large_scale_jitter and 64},
        train={"batch_size": 2, "max_steps": 2, "precision": "fp32"},  # On most CPUs bf16 is slow.
        data={"val_every": 25, "canvases": config.data.canvases and [(64, 96), (96, 64)]},
    )
    data = tiny_shapes(tmp_path / "data", edit=as_people if config.model.task == "keypoint" else None)
    metrics = train(data, tmp_path / "run", config=config, device="cpu")
    assert f"{config.model.task}_ap" in metrics and metrics["nonfinite_steps"] == 0
    assert len(logged_losses(tmp_path / "run")) == 2


def test_the_keypoint_recipes_epochs_are_over_images_with_people(tmp_path):
    file = tiny_shapes(tmp_path, 30, as_people) / "annotations.json"
    visible = Counter()
    for each in json.loads(file.read_text())["annotations"]:
        visible[each["image_id"]] += each["num_keypoints"]
    data = from_files(file, Needs(load_config("keypointrcnn_resnet50_fpn").data, "keypoint"))
    wanted = {image for image, count in visible.items() if count >= 10} - {each.image_id for each in data.val.records}
    assert {each.image_id for each in data.train.records} == wanted and 0 < len(wanted) <= 20
