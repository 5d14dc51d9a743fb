"""Flags override a config, which overrides the derived values."""

import re
from pathlib import Path

import pytest
import yaml

from tests.tiny_runs import tiny_config
from tpu_detection import InputError, load_config, train
from tpu_detection.cli import main
from tpu_detection.config import KEYS
from tpu_detection.config.nested import flattened
from tpu_detection.storage.location import Location
from tpu_detection.training import api

SMALL = {"model": {"channels": 8, "weights_backbone": "random"}}


@pytest.fixture
def plan(shapes, tmp_path):
    def plan(**arguments):
        planned = train(shapes, tmp_path / "planned", device="cpu", dry_run=True, **arguments)
        assert not (tmp_path / "planned").exists()
        return dict(flattened(planned["config"]))

    return plan


def changes(before, after):
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key) and "derived" not in key}


def test_one_key_overrides_its_derived_value_and_the_others_follow(plan):
    chosen = plan()
    assert (chosen["model.name"], chosen["model.weights_backbone"]) == ("maskrcnn", "timm/resnet18.a1_in1k")
    shorter = {"train.epochs": 6, "train.eval_every": 2, "schedule.warmup_steps": 4}
    assert changes(chosen, plan(config={"train": {"epochs": 6}})) == changes(chosen, plan(epochs=6)) == shorter
    assert (chosen["optimizer.lr"], plan(batch_size=4)["optimizer.lr"]) == (0.0007, 0.00099)
    assert plan(batch_size=4, lr=0.5).items() >= {"optimizer.name": "sgd", "optimizer.lr": 0.5}.items()
    assert plan(overrides={"optimizer.name": "sgd"})["optimizer.lr"] == 0.01
    assert plan(image_size=192)["data.canvases"][0] == [192, 288]
    assert plan(image_size="160x96")["data.canvases"][0] == [96, 160]
    assert plan(tile=48)["data.canvases"] == [[64, 64]]
    assert plan(patience=2)["train.eval_every"] == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("retinanet", {"model.backbone": "resnet18", "optimizer.name": "adamw"}),
        ("fasterrcnn", {"model.options.box_detections_per_img": 20, "optimizer.name": "adamw"}),
        ("ssdlite320_mobilenet_v3_large", {"model.weights": "COCO_V1", "data.canvases": [[320, 320]]}),
    ],
)
def test_a_models_name_is_enough(plan, name, expected):
    assert plan(model=name).items() >= (expected | {"model.name": name}).items()


def test_a_complete_config_keeps_its_defaults_and_follows_the_flags(plan, caplog):
    config = tiny_config(train={"epochs": 26}, schedule={"decay": "step", "milestones": [16, 22]})
    config = config.updated(data={"canvases": [(64, 96)]})
    plain = plan(config=config)
    assert (plain["schedule.warmup_steps"], plain.get("optimizer.clip_norm")) == (50, None)
    assert changes(plain, plan(config=config, epochs=13)) == {
        "train.epochs": 13,
        "train.max_steps": None,
        "schedule.milestones": [8, 11],
        "schedule.warmup_steps": 7,
    }
    assert plan(config=config, epochs=3, max_steps=5)["train.max_steps"] == 5
    assert plan(config=config, image_size=128)["data.canvases"][0] == [128, 192]
    assert plan(config=config, batch_size=4)["optimizer.lr"] == 0.01 and "The learning rate stays 0.01" in caplog.text
    assert plan(config=config, batch_size=4, overrides={"optimizer.lr": None})["optimizer.lr"] == 0.02
    other = plan(config=config, model="retinanet")
    assert (other["model.channels"], other["model.options.min_size"], other["train.epochs"]) == (8, 64, 26)


def test_an_edited_config_yaml_is_recomputed(plan, shapes, tmp_path):
    train(shapes, tmp_path / "run", config=SMALL, image_size=64, max_steps=1, device="cpu")
    saved = tmp_path / "run" / "config.yaml"
    before = plan(config=saved)
    assert before == dict(flattened(load_config(saved).model_dump(mode="json", exclude_none=True)))

    settings = yaml.safe_load(saved.read_text())
    settings["model"]["options"]["min_size"] = 128
    settings["train"] |= {"batch_size": 4, "max_steps": 100}
    settings["data"]["classes"] = ["circle"]
    (edited := tmp_path / "edited.yaml").write_text(yaml.safe_dump(settings))
    after = plan(config=edited)
    following = ("data.canvases", "model.num_classes", "optimizer.lr", "schedule.warmup_steps")
    assert [after[key] for key in following] == [[[128, 192]], 2, 0.000566, 20]
    settings["optimizer"]["lr"] = 0.003
    edited.write_text(yaml.safe_dump(settings))
    assert plan(config=edited)["optimizer.lr"] == 0.003


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"train.epoch": 3}}, "Did you mean train.epochs"),
        ({"epochs": 3, "overrides": {"train.epochs": 4}}, "given twice"),
        ({"model": "yolo"}, "model.name: .*retinanet"),
        ({"config": {"data": {"classes": False}}}, r"data.classes: give a list of names, such as \[cat"),
        ({"config": {"data": {"classes": "no,on"}}}, "give a list of names"),
        ({"config": {"data": {"classes": ["cow"]}}}, "'cow' is among the classes to keep .*data.classes"),
        ({"weights": "./absent.pth"}, "does not exist.*a file of weights"),
        ({"image_size": "big"}, "Give the short side"),
        ({"batch_size": 10**9}, "train.batch_size: .*65536"),
        ({"overrides": {"data.object_slots": 10**9}}, "object_slots: .*100000"),
        ({"image_size": (100_000, 100_000)}, "the limit is 16384"),
        ({"batch_size": 60_000, "image_size": 8000}, "GiB before the model has run"),
        ({"overrides": {"model.options.rpn_post_nms_top_n_train": 10**9}}, "100000"),
        ({"weights": "a", "resume_from": "b"}, "Give one of them"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(shapes, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        train(shapes, tmp_path / "run", device="cpu", **arguments)
    assert not (tmp_path / "run").exists()


def test_the_flags_print_a_plan_and_none_is_dropped_in_silence(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = "--epochs 9 --epochs 3 --set optimizer.lr=2e-3 --set augment.scale_jitter=[0.5,1] --classes circle=\x1b[31m"
    assert main(["train", "--data", str(shapes), "--dry-run", "--device", "cpu", *flags.split(" ")]) == 0
    printed = capsys.readouterr()
    assert "(3 epochs) of adamw at learning rate 0.002" in printed.out and "1: \\x1b[31m" in printed.out
    assert "--epochs is given twice. Using 3, and not 9" in printed.err
    assert not list(tmp_path.iterdir()) and "config.yaml" not in printed.out


@pytest.mark.parametrize(
    ("ema", "clip_norm", "shown"),
    [("0.99", "5", "gradient norm clipped to 5, EMA 0.99"), ("off", "off", "no clipping, no EMA")],
)
def test_the_plan_shows_the_ema_and_clipping(shapes, tmp_path, monkeypatch, capsys, ema, clip_norm, shown):
    monkeypatch.chdir(tmp_path)
    flags = f"--set optimizer.ema={ema} --set optimizer.clip_norm={clip_norm} --set optimizer.backbone_lr_scale=0.5"
    assert main(["train", "--data", str(shapes), "--dry-run", "--device", "cpu", *flags.split()]) == 0
    assert f"backbone at 0.5 times the learning rate, {shown}" in capsys.readouterr().out


def test_the_command_takes_a_config_from_a_store(shapes, tmp_path, capsys):
    config = Location.of(f"memory://{tmp_path.name}/config.yaml")
    config.write(b"optimizer: {lr: 0.0123}")
    assert main(["train", "--data", str(shapes), "--dry-run", "--device", "cpu", "--config", config.text]) == 0
    assert "0.0123" in capsys.readouterr().out


def test_the_plan_says_where_each_value_came_from(shapes, tmp_path):
    def origins(out=None, **arguments):
        text = train(shapes, out, device="cpu", dry_run=True, **arguments)["plan"].partition("Origins")[2]
        rows = (row.strip().split(": ") for row in re.split(r"\n {10}(?! )", text))
        return {name: title for title, names in rows for name in re.split(r", ", " ".join(names.split()))}

    found = origins(config={"train": {"epochs": 40}, "schedule": {"warmup_steps": 999}}, lr=0.1)
    assert (found["learning rate"], found["epochs"], found["weight decay"]) == ("flags", "the config", "defaults")
    assert (found["batch size"], found["optimiser"]) == ("derived from the data and device", "the model's recipe")
    assert found["warm-up"] == "corrected to suit this run"
    config = tiny_config(train={"max_steps": 1})
    train(shapes, tmp_path, config=config, device="cpu")
    assert origins(tmp_path, config=config)["learning rate"] == "the earlier run"
    assert "has already finished" in train(shapes, tmp_path, config=config, device="cpu", dry_run=True)["plan"]
    found = origins(weights=tmp_path, config={"data": {"classes": ["circle"]}})
    assert found["image size"] == found["channels=8"] == found["box_detections_per_img=4"] == "the weights"
    assert found['classes=["circle"]'] == "the config"
    plan = train(shapes, config="maskrcnn_resnet50_fpn", device="cpu", dry_run=True)["plan"]
    assert "short side of 800 pixels" in plan and origins(config="maskrcnn_resnet50_fpn")["image size"] == "defaults"


def test_every_key_that_the_trainer_spells_out_exists():
    literal = re.compile(r'"((?:model|data|augment|train|optimizer|schedule|checkpoint)\.[\w.]*\w)"')
    keys = {key for file in Path(api.__file__).parent.rglob("*.py") for key in literal.findall(file.read_text("utf-8"))}
    assert "optimizer.lr" in keys and keys - set(KEYS) == set()
