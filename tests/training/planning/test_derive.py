from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tpu_detection import InputError, train
from tpu_detection.core.records import Annotation, Record, Split
from tpu_detection.data.training_data import TrainingData
from tpu_detection.runtime.device import Device
from tpu_detection.training.planning import derive
from tpu_detection.training.planning.collect import collect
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
    assert len(chosen(data(count=2000), device="tpu").data.canvases) == 3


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
