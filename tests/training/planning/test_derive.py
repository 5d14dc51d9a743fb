from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.tiny_runs import tiny_config
from tpu_detection import InputError, train
from tpu_detection.core.records import Annotation, Record, Split
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.training_data import TrainingData
from tpu_detection.models.build import build_model
from tpu_detection.runtime.device import Device
from tpu_detection.training.planning import derive
from tpu_detection.training.planning.collect import collect
from tpu_detection.training.planning.plan import training_canvases
from tpu_detection.training.planning.request import Request
from tpu_detection.training.planning.settings import Origin


def on(name):
    return Device(name, "fp32", torch.device("cpu"))


def chosen(given, config=None, flags=None, earlier=None, device="cpu"):
    return derive.choose_config(given, on(device), collect(Request.of(config, flags or {})), earlier)


def data(count=128, size=(400, 500), side=150, objects=2, task="mask"):
    annotations = (Annotation(1, (0, 0, side, side), side**2),) * objects
    sizes = [size[::-1] if index % 4 == 0 else size for index in range(count)]
    split = Split(tuple(Record(i, Path(f"{i}.jpg"), *sizes[i], annotations) for i in range(count)), ("a",), (1,))
    return TrainingData(task, split, split, read=None)


@pytest.mark.parametrize(
    ("size", "side", "expected"),
    [((400, 500), 150, (256, 320)), ((3000, 3000), 60, (512, 512)), ((100, 400), 50, (128, 224))],
    ids=["large objects", "small objects", "small wide images"],
)
def test_the_size_follows_the_objects_and_images(size, side, expected):
    options = chosen(data(size=size, side=side)).model.options
    assert (options.min_size, options.max_size) == expected


@pytest.mark.parametrize(("count", "epochs"), [(4, 150), (128, 6), (10_000, 1)])
def test_the_epochs_follow_the_number_of_images(count, epochs):
    assert chosen(data(count), device="xla").train.epochs == epochs


def test_a_tpu_starts_from_coco_and_compiles_one_canvas_for_a_short_run():
    config = chosen(data(size=(800, 1200), task="box"), device="tpu")
    assert (config.model.name, config.model.weights) == ("fasterrcnn_resnet50_fpn", "COCO_V1")
    assert config.data.canvases == ((1216, 1216),)
    assert len(chosen(data(count=2000), device="tpu").data.canvases) == 2


def varied(count):
    """Return data of many aspect ratios, whose last image is a portrait that only validation has."""
    (record,) = data(1).train.records
    sizes = [(600, 600 + index * 37 % 400) for index in range(count)]
    train = Split(tuple(replace(record, height=height, width=width) for height, width in sizes), ("a",), (1,))
    return TrainingData("mask", train, replace(train, records=(replace(record, height=900, width=600),)), read=None)


RECIPE = "maskrcnn_resnet50_fpn"


def test_a_run_gets_the_canvases_that_it_pays_for_and_its_config_repeats_them_anywhere():
    given = varied(4000)
    long, short = (chosen(given, RECIPE, {"train.epochs": epochs}, device="tpu") for epochs in (3000, 1))
    eager = chosen(given, RECIPE, {"train.epochs": 1})
    assert [len(each.data.canvases) for each in (long, short, eager)] == [6, 1, 6]
    for config in (long, short, eager):
        assert all(chosen(given, config, device=name).data.canvases == config.data.canvases for name in ("cpu", "tpu"))
        assert len(training_canvases(config, given)) == 4000
    assert long.canvases_for_any_image == short.canvases_for_any_image == [(800, 1344), (1344, 800)]
    few = chosen(varied(40), RECIPE)
    assert BatchOrder(training_canvases(few, varied(40)), 16, 0).steps_per_epoch <= 4


def test_reshaping_augmentation_and_a_square_detr_keep_their_room():
    assert chosen(varied(400), RECIPE, {"augment.iou_crop": True}).data.canvases == ((800, 1344), (1344, 800))
    assert chosen(varied(400), RECIPE, {"augment.scale_jitter": [0.5, 2]}).data == chosen(varied(400), RECIPE).data
    square = {"model": {"name": "rt_detr_v2", "options": {"resize": "square"}}}
    assert chosen(replace(data(size=(300, 900), count=1), task="box"), square).data.canvases == ((640, 640),)


@pytest.mark.parametrize(
    ("task", "objects", "flags", "slots"),
    [
        ("mask", 2, {}, 8),
        ("mask", 7, {}, 24),
        ("mask", 42, {}, None),
        ("box", 2, {}, None),
        ("mask", 2, {"train.head_slots": False}, 0),
    ],
)
def test_the_head_slots_follow_the_objects(task, objects, flags, slots):
    config = RECIPE if task == "mask" else "fasterrcnn_resnet50_fpn"
    assert chosen(data(objects=objects, task=task), config, flags).train.head_slots == slots


@pytest.mark.parametrize(
    ("count", "flags", "batch"),
    [(128, {}, 8), (127, {}, 4), (128, {"train.precision": "fp32"}, 4), (128, {"model.name": f"{RECIPE}_v2"}, 4)],
)
def test_a_chip_gets_eight_images_where_the_set_and_the_memory_allow(count, flags, batch, monkeypatch):
    monkeypatch.setattr("tpu_detection.runtime.device.tpu_chips", lambda: ["v5e"])
    assert chosen(data(count, size=(800, 1200)), flags=flags, device="tpu").train.batch_size == batch


@pytest.mark.parametrize(
    ("device", "flag", "precision"),
    [("tpu", "avx2", "bf16"), ("cpu", "amx_bf16", "bf16"), ("cpu", "avx2", "fp32"), ("xla", "amx_bf16", "fp32")],
)
def test_a_new_run_uses_bf16_where_the_hardware_has_it(device, flag, precision, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"flags\t\t: fpu {flag} sse\n")
    monkeypatch.setattr("tpu_detection.runtime.device._CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    config = chosen(data(), "pennfudan_r18", device=device)
    assert (config.train.precision, config.stated_precision) == (precision, None)
    assert chosen(data(), "pennfudan_r18", {"train.precision": "bf16"}, device=device).stated_precision == "bf16"


@pytest.mark.parametrize("config", [None, "pennfudan_r18", "its own"])
def test_a_run_that_has_begun_keeps_what_an_earlier_release_chose(config):
    given = varied(400)
    new = chosen(given, None if config == "its own" else config, device="tpu")
    canvases = new.model.inputs.default_canvases()
    batch = 4 if config is None else new.train.batch_size
    old = new.updated(data={"canvases": canvases}, train={"precision": None, "head_slots": None, "batch_size": batch})
    old = old.model_copy(update={"derived": {"data.canvases": [list(each) for each in canvases]}})
    resumed = chosen(given, old if config == "its own" else config, earlier=old, device="tpu")
    assert resumed.data.canvases == old.data.canvases and "data.canvases" in resumed.derived
    assert (resumed.train.batch_size, resumed.train.precision, resumed.train.head_slots) == (batch, None, None)


def test_the_plan_states_the_sampling_and_the_compiles(shapes):
    passed = build_model(tiny_config(model={"options": {"box_batch_size_per_image": 512}}), 4, load_weights=False)
    plan = train(shapes, model=passed, device="xla", dry_run=True)["plan"]
    assert "mask head trains on a random sample of at most 16" in plan and "1 program to train" in plan


def test_weights_that_cannot_be_downloaded_are_refused(shapes, tmp_path, monkeypatch):
    def time_out(*_, **__):
        raise OSError("timed out")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", time_out)
    with pytest.raises(InputError, match=r"Cannot download .*COCO_V1.*timed out"):
        train(shapes, tmp_path, model="fasterrcnn_resnet50_fpn", device="cpu")
    assert not (tmp_path / "config.yaml").exists()


def test_a_run_that_would_be_scored_on_no_object_is_refused():
    with pytest.raises(InputError, match="no labelled object"):
        chosen(replace(data(), val=data(objects=0).val))


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_a_crowded_image_can_be_detected_whole(device):
    options = chosen(data(objects=330), device=device).model.options
    assert options.rpn_post_nms_top_n_test > options.box_detections_per_img >= 330


def test_a_new_rule_fills_an_open_key_and_overrides_no_explicit_one(monkeypatch):
    monkeypatch.setattr(derive, "RULES", [*derive.RULES, (Origin.DERIVED, lambda *_: {"optimizer.ema": 0.9})])
    assert chosen(data()).optimizer.ema == 0.9
    assert chosen(data(), flags={"optimizer.ema": 0.5}).optimizer.ema == 0.5
    assert chosen(data(), "pennfudan_r18").optimizer.ema is None
