import re
from pathlib import Path

import pytest

from tpu_detection.config import KEYS, load_config
from tpu_detection.config.files import read_value
from tpu_detection.errors import InputError
from tpu_detection.storage.location import Location

ROOT = Path(__file__).parents[2]
MODEL = "model: {name: maskrcnn, backbone: resnet18}\n"


def load_text(folder, text, encoding="utf-8"):
    (folder / "run.yaml").write_text(text, encoding=encoding)
    return load_config(folder / "run.yaml")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*/*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_survive_saving(path, tmp_path):
    config = load_config(path)
    assert load_text(tmp_path, config.to_yaml()) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it(tmp_path, encoding):
    text = MODEL + "data:\r\n  # val_every: 4\r\noptimizer: {lr: 1e-3}\r\n"
    assert load_text(tmp_path, text, encoding).optimizer.lr == 0.001


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + "train: {epoch: 3}", "train.epoch: unknown key. Did you mean train.epochs?"),
        (MODEL + "train: {lr: 0.1}", "Did you mean optimizer.lr?"),
        (MODEL + "optimizer: {learning_rate: 0.1}", "Did you mean optimizer.lr?"),
        (MODEL + "colour: red", "colour: unknown key"),
        (MODEL + "train: {batch_size: 0}", "train.batch_size: Input should be greater than 0 (found 0)"),
        (MODEL + "train: {epochs: yes}", "train.epochs: expected a number"),
        (MODEL + "optimizer: {lr: .nan}", "optimizer.lr"),
        (MODEL + "data: {canvases: [[100, 128]]}", "data.canvases: each side should be a multiple of 32"),
        ("model: {name: fasterrcnn_resnet50_fpn}\naugment: {copy_paste: 0.5}", "needs masks"),
        ("model: {name: retinanet_resnet50_fpn, options: {box_nms_thresh: 0.4}}", "not an option of this model"),
        ("model: {name: retinanet, backbone: resnet18, options: {anchor_sizes: [8, 16]}}", "each of the 5 feature"),
        ("model: {name: fcos, backbone: resnet18, channels: 48}", "a multiple of 32"),
        ("model: {name: fcos, backbone: 'timm/hf-hub:someone/model'}", "there is no backbone"),
        ("model: {name: fcos_resnet50_fpn, in_channels: 4, options: {image_mean: [1, 2, 3]}}", "need 4 values"),
        ("model: {name: ssd300_vgg16}\ndata: {canvases: [[320, 320]]}", "takes only 300x300"),
        (MODEL + "augment: {size_factors: [1, 2]}", "for a DETR with one image size"),
        (MODEL + "augment: {scale_jitter: [2, 1]}", "smaller number first"),
        (MODEL + "schedule: {milestones: [3]}", "decay: step"),
        (MODEL + "version: 2", "version"),
        (MODEL + "train: {epochs: 1}\ntrain: {seed: 1}", "`train` is given again on line 3"),
        ("model: {name: maskrcnn}", "needs a backbone"),
        ("model: {name: maskrcnn_resnet50_fpn, backbone: resnet18}", "fixes backbone"),
        ("model: {name: maskrcnn_resnet50_fpn, min_size: 3}", "Did you mean model.options.min_size?"),
        ("model: {name: maskrcnn_resnet50_fpn, options: {box_fg_iou_thresh: 0.4}}", "is above"),
        ("model: {name: maskrcnn_resnet50_fpn, trainable_backbone_layers: 2}", "train whole"),
        ("model: !!python/name:os.getcwd", "not valid YAML"),
        ("model: [", "not valid YAML"),
        ("", "should hold sections"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"(?s)run\.yaml.*{re.escape(message)}"):
        load_text(tmp_path, text)


def test_class_names_stay_as_they_are_written(tmp_path):
    config = load_text(tmp_path, MODEL + "data: {classes: [no, on, 1.10, 007, 3], skip_bad_images: on}")
    assert config.data.classes == ("no", "on", "1.10", "007", "3") and config.data.skip_bad_images is True
    assert load_text(tmp_path, config.to_yaml()) == config
    # A plain number keeps its type, which is part of a stored run's digest.
    assert read_value("data.classes", "[no, 1.10, 3]") == ["no", "1.10", 3]


def test_a_config_is_read_from_a_url(tmp_path):
    remote = Location.of(f"memory://{tmp_path.name}/config.yaml")
    with pytest.raises(InputError, match=r"memory://.*no such file"):
        load_config(remote.text)
    remote.write(MODEL.encode())
    assert load_config(remote.text) == load_text(tmp_path, MODEL)


def test_the_manual_explains_every_key():
    manual = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert [key for key in KEYS if f"`{key.rpartition('.')[2]}`" not in manual] == []


def test_an_update_reaches_nested_keys_and_gives_another_optimizer_its_own_rate():
    config = load_config("pennfudan_r18")
    options = config.updated(model={"options": {"max_size": 400, "box_detections_per_img": None}}).model.options
    assert (options.min_size, options.max_size, options.box_detections_per_img) == (256, 400, None)
    adamw = config.updated(optimizer={"name": "adamw"})
    assert (adamw.optimizer.lr, adamw.optimizer.clip_norm) == (1e-4, 10)
    assert adamw.updated(optimizer={"name": "sgd"}).optimizer.lr == 0.01
    explicit = config.updated(optimizer={"name": "adamw", "lr": 0.3})
    assert explicit.updated(optimizer={"name": "adamw"}).optimizer.lr == 0.3
