from dataclasses import replace
from pathlib import Path

import pytest

from tests.training.planning.test_derive import chosen
from tpu_detection import InputError, train
from tpu_detection.core.records import Annotation, Record, Split
from tpu_detection.data.training_data import TrainingData

NARROW = {"model.backbone": "resnet18", "model.channels": 32, "model.stages": 3}


def data_of(*classes, count=200):
    """Return images of 640x480. Each argument lists the width and height of one class's objects in every image."""
    objects = tuple(Annotation(n, (0, 0, w, h), w * h) for n, sizes in enumerate(classes, 1) for w, h in sizes)
    records = tuple(Record(n, Path(f"{n}.jpg"), 480, 640, objects) for n in range(count))
    split = Split(records, tuple(map(str, range(len(classes)))), tuple(range(len(classes))))
    return TrainingData("box", split, split, read=None)


CELLS = data_of([(100, 100)] * 12, [(40, 40)])
PEOPLE = data_of([(40, 100), (60, 180), (80, 280)])


def test_a_rare_class_of_small_objects_raises_the_image_size():
    assert chosen(data_of([(100, 100)] * 12 + [(40, 40)])).model.options.min_size == 256
    assert chosen(CELLS).model.options.min_size == 384


def test_anchors_change_only_where_the_usual_ones_miss_the_objects():
    usual = chosen(CELLS).model.options
    assert (usual.anchor_sizes, usual.aspect_ratios) == (None, None)
    small = chosen(CELLS, flags=NARROW | {"model.options.min_size": 192}).model.options
    assert small.anchor_sizes == ((16, 32), (45, 64), (91, 128), (181, 256))
    assert chosen(PEOPLE).model.options.aspect_ratios == (2.5, 3, 3.5)
    turned = [chosen(PEOPLE, flags={"augment.rotation": each}).model.options.aspect_ratios for each in (10, 90)]
    assert turned == [(2.5, 3, 3.5), None]


def test_pretrained_heads_keep_their_anchors_box_coding_and_optimiser():
    config = chosen(data_of([(3, 12)]), device="tpu")
    options = config.model.options
    assert (options.anchor_sizes, options.aspect_ratios, options.bbox_reg_weights) == (None, None, None)
    assert (config.model.weights, config.optimizer.name) == ("COCO_V1", "sgd")


@pytest.mark.parametrize(
    ("flags", "head_rate"),
    [({}, 7e-4), (NARROW, 2e-3), (NARROW | {"train.epochs": 16}, 1e-3), ({"train.epochs": 400}, 4e-4)],
)
def test_new_heads_learn_faster_than_the_backbone_in_a_short_run(flags, head_rate):
    optimizer = chosen(CELLS, flags={"train.epochs": 4} | flags).optimizer
    assert optimizer.name == "adamw" and optimizer.lr == pytest.approx(head_rate, rel=0.02)
    assert optimizer.lr * optimizer.backbone_lr_scale == pytest.approx(4e-4, rel=0.03)


def test_a_shortened_resnet_keeps_its_first_stage_frozen_unless_it_is_random():
    assert chosen(CELLS, flags=NARROW).model.trainable_backbone_layers == 2
    config = chosen(CELLS, flags=NARROW | {"model.weights_backbone": "random"})
    assert (config.model.trainable_backbone_layers, config.optimizer.backbone_lr_scale) == (None, 1)


@pytest.mark.parametrize("hardware", ["cpu", "tpu"])
def test_only_a_long_run_is_augmented_and_by_the_scales_of_its_objects(hardware):
    short, cells, people = (
        chosen(given, flags={"train.epochs": epochs}, device=hardware)
        for given, epochs in ((PEOPLE, 6), (CELLS, 80), (PEOPLE, 80))
    )
    assert (short.augment.in_words(), short.optimizer.ema) == ("flips", None)
    assert people.augment.mosaic and people.augment.plain_epochs == 10 and 0.99 < people.optimizer.ema < 1
    assert cells.augment.scale_jitter is None and people.augment.scale_jitter == (0.53, 1.89)


def test_the_users_own_augmentation_gets_none_added():
    config = chosen(replace(PEOPLE, datasets=[object()]), flags={"train.epochs": 80})
    assert config.augment.in_words() == "flips" and config.optimizer.ema


def test_a_complete_config_gets_none_of_the_recipe():
    config = chosen(PEOPLE, "pennfudan_r18", {"train.epochs": 80})
    assert (config.augment.in_words(), config.optimizer.ema, config.data.val_limit) == ("flips", None, None)
    assert (config.model.options.aspect_ratios, config.model.options.bbox_reg_weights) == (None, None)


def test_a_run_that_began_without_the_recipe_goes_on_without_it():
    flags = NARROW | {"train.epochs": 80}
    model = {"name": "fasterrcnn", "weights_backbone": "timm/resnet18.a1_in1k"}
    options = chosen(CELLS).model.options.model_dump() | {"min_size": 256, "max_size": 352}
    options |= {"box_batch_size_per_image": 64, "box_positive_fraction": None, "bbox_reg_weights": None}
    sections = {"model": model | {"backbone": "resnet18", "options": options}, "optimizer": {"clip_norm": 10}}
    old = chosen(CELLS, sections, flags | {"schedule.warmup_steps": 400, "train.eval_every": 27})
    assert old.optimizer.name == "sgd" and not old.differences(chosen(CELLS, flags=flags, earlier=old))


def test_the_plan_holds_out_at_most_5000_images_unless_a_share_is_given():
    assert chosen(CELLS).data.val_limit == 5000
    assert chosen(CELLS, flags={"data.val_fraction": 0.3}).data.val_limit is None


def test_the_plan_prints_the_augmentation_and_the_anchors(shapes):
    plan = train(shapes, device="cpu", epochs=1000, overrides={"model.options.aspect_ratios": [3]}, dry_run=True)[
        "plan"
    ]
    assert "mosaic 50%, colour; plain for the last 125 epochs" in plan and "3 times as high as wide" in plan


def test_off_turns_the_automatic_augmentation_off():
    keys = ["augment.mosaic", "augment.scale_jitter", "augment.color_jitter", "augment.size_factors", "optimizer.ema"]
    config = chosen(PEOPLE, flags={"train.epochs": 80} | dict.fromkeys(keys, False))
    assert (config.augment.in_words(), config.optimizer.ema) == ("flips", 0)


def test_copy_paste_needs_masks_in_the_data_but_no_named_model(shapes):
    flags = {"augment.copy_paste": 0.3}
    assert "copy-paste 30%" in train(shapes, device="cpu", overrides=flags, dry_run=True)["plan"]
    with pytest.raises(InputError, match="copy_paste needs masks"):
        chosen(CELLS, flags=flags)


def test_both_learning_rates_of_a_runs_config_follow_a_new_length():
    short = chosen(CELLS, flags=NARROW | {"train.epochs": 1})
    longer, fresh = chosen(CELLS, short, {"train.epochs": 16}), chosen(CELLS, flags=NARROW | {"train.epochs": 16})
    assert longer.optimizer == fresh.optimizer != short.optimizer
