"""Every shipped COCO recipe runs, on small images and from random weights."""

import json
from collections import Counter

import pytest

from tests.families import small_options
from tests.tiny_runs import logged_losses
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
    assert "reproduced here" in shipped_configs()[name].read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RECIPES if not name.endswith("v5e")])
def test_a_recipe_takes_a_few_steps(name, tiny_coco, tmp_path):
    config = load_config(name)
    config = config.updated(
        model={"weights_backbone": None, "trainable_backbone_layers": None, "options": small_options(name)},
        augment={"large_scale_jitter": config.augment.large_scale_jitter and 64},
        train={"batch_size": 2, "max_steps": 2},
        data={"val_every": 25},
    )
    labels = "person_keypoints" if config.model.task == "keypoint" else "instances"
    metrics = train(tiny_coco / "annotations" / f"{labels}_train2017.json", tmp_path, config=config, device="cpu")
    assert f"{config.model.task}_ap" in metrics and len(logged_losses(tmp_path)) == 2


def test_the_keypoint_recipes_epochs_are_over_images_with_people(tiny_coco):
    file = tiny_coco / "annotations" / "person_keypoints_train2017.json"
    visible = Counter()
    for each in json.loads(file.read_text())["annotations"]:
        visible[each["image_id"]] += each["num_keypoints"]
    data = from_files(file, Needs(load_config("keypointrcnn_resnet50_fpn").data, "keypoint"))
    wanted = {image for image, count in visible.items() if count >= 10} - {each.image_id for each in data.val.records}
    assert {each.image_id for each in data.train.records} == wanted and 0 < len(wanted) < 30
