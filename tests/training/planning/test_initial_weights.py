"""Start a run from weights that were trained before."""

import argparse
import functools
import http.server
import logging
import shutil
import threading

import pytest
import safetensors.torch
import torch
import torchvision
from torchvision.models import WeightsEnum

from tests.tiny_runs import drop_masks, tiny_config, tiny_shapes
from tpu_detection import InputError, evaluate, load, load_config, train
from tpu_detection.cli import main
from tpu_detection.config import parse_config
from tpu_detection.models.build import build_model
from tpu_detection.models.transfer import transfer

STILL = {"lr": 1e-30, "max_steps": 1, "device": "cpu"}
"""A run that ends with the weights that it began with."""
SCORES, BOXES = "roi_heads.box_predictor.cls_score.weight", "roi_heads.box_predictor.bbox_pred.weight"
MOBILENET = "fasterrcnn_mobilenet_v3_large_fpn"


@pytest.fixture(autouse=True)
def _with_the_log(caplog):
    caplog.set_level(logging.INFO, "tpu_detection")


@pytest.fixture(scope="module")
def first(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), folder / "backbone.safetensors")
    config = tiny_config(model={"weights_backbone": str(folder / "backbone.safetensors")})
    train(shapes, folder / "run", config=config, device="cpu")
    (folder / "backbone.safetensors").unlink()
    assert main(["export", "--checkpoint", f"{folder}/run", "--format", "torchvision", "--out", f"{folder}/out"]) == 0
    return folder


@pytest.mark.parametrize("source", ["run", "run/best", "run/checkpoints/step-2", "out", "out/weights.pth"])
def test_a_run_or_export_brings_its_model(first, shapes, tmp_path, source):
    train(shapes, tmp_path, weights=first / source, **STILL)
    ours, theirs = load(tmp_path), load(first / "run")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert ours.inputs == theirs.inputs and ours.outputs == theirs.outputs
    assert [each.requires_grad for each in ours.parameters()] == [each.requires_grad for each in theirs.parameters()]


def test_classes_keep_their_rows_by_name_and_the_run_outlives_its_source(first, tmp_path, caplog):
    shapes = tiny_shapes(tmp_path / "data", edit=lambda document: document["categories"][1].update(name="kite"))
    source, out = shutil.copytree(first / "run", tmp_path / "source"), tmp_path / "run"
    arguments = STILL | {"weights": source, "classes": ["kite", "triangle", "circle=disc"], "max_steps": 2}
    assert not train(shapes, out, max_hours=1e-9, **arguments)["finished"]
    assert "Loaded step 2" in caplog.text and "'triangle', 'disc'. New: 'kite'." in caplog.text
    shutil.rmtree(source)
    assert train(shapes, out, **arguments)["resumed_from_step"] == 1
    ours, theirs = load(out).state_dict(), load(first / "run").state_dict()
    for key, width in (SCORES, 1), (BOXES, 4), ("roi_heads.mask_predictor.mask_fcn_logits.weight", 1):
        new, old = (each[key].unflatten(0, (4, width)) for each in (ours, theirs))
        torch.testing.assert_close(new[[0, 2, 3]], old[[0, 3, 1]])
        assert not torch.allclose(new[1], old[2])


def test_another_model_lists_what_does_not_fit(first, tmp_path, caplog):
    data = tiny_shapes(tmp_path / "data", edit=drop_masks)
    train(data, tmp_path / "run", weights=first / "run", model="fasterrcnn", **STILL)
    assert "left out: roi_heads.mask_head.0.0" in caplog.text
    torch.testing.assert_close(load(tmp_path / "run").state_dict()[SCORES], load(first / "run").state_dict()[SCORES])
    with pytest.raises(InputError, match=r"(?s)Most of the weights.*backbone"):
        train(data, tmp_path / "other", weights=first / "run", model="ssdlite320_mobilenet_v3_large", **STILL)


def test_a_training_scripts_file_of_stock_torchvision_by_url(shapes, tmp_path, caplog):
    stock = torchvision.models.get_model(MOBILENET, weights_backbone=None, num_classes=4)
    wrapped = {f"module.{key}": value for key, value in stock.state_dict().items()}
    torch.save({"model": wrapped, "epoch": 3, "args": argparse.Namespace(lr=0.1)}, tmp_path / "model_3.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model_3.pth?download=1"
        few = {"model.options": {"rpn_post_nms_top_n_train": 8, "rpn_post_nms_top_n_test": 8}}
        train(shapes, tmp_path / "run", weights=url, image_size=64, overrides=few, **STILL)
        server.shutdown()
    assert load_config(tmp_path / "run" / "config.yaml").model.name == MOBILENET
    torch.testing.assert_close(dict(load(tmp_path / "run").named_parameters()), dict(stock.named_parameters()))
    assert "classes are matched in order" in caplog.text


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save({"model": Planted(path.with_name("ran"))}, path), "could run code"),
        (lambda path: path.write_text("<html>Sign in</html>"), "damaged, or holds no weights"),
        (lambda path: torch.save([1, 2], path), "no state dict"),
        (lambda path: None, "does not exist"),
    ],
)
def test_a_bad_file_is_named_and_nothing_in_it_runs(shapes, tmp_path, write, message):
    write(tmp_path / "weights.pth")
    with pytest.raises(InputError, match=rf"weights\.pth.*{message}"):
        train(shapes, tmp_path / "run", weights=tmp_path / "weights.pth", **STILL)
    assert {each.name for each in tmp_path.iterdir()} <= {"weights.pth"}


def test_coco_weights_keep_the_rows_of_cocos_classes(monkeypatch, caplog):
    state = torchvision.models.get_model(MOBILENET, weights_backbone=None).state_dict()
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: state)
    config = parse_config({"model": {"name": MOBILENET, "weights": "COCO_V1"}}, "the test")
    model = build_model(config, 4, class_names=["dog", "yeti", "Person"])
    assert torch.equal(model.state_dict()[SCORES][[0, 1, 3]], state[SCORES][[0, 18, 1]])
    assert "'dog', 'Person'. New: 'yeti'" in caplog.text


@pytest.mark.parametrize("name", ["retinanet", "fcos", "ssdlite320_mobilenet_v3_large"])
def test_a_kept_class_of_a_one_stage_head_scores_as_before(name):
    section = {"name": name} | ({} if name.startswith("ssd") else {"backbone": "resnet18", "channels": 32})
    old, new = (build_model(parse_config({"model": section}, "the test"), count).eval() for count in (4, 3))
    for weight in old.head.classification_head.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    transfer(new, old.state_dict(), "old", ["a", "b", "c"], ["c", "z"])
    with torch.no_grad():
        maps = [torch.rand_like(each) for each in old.backbone(torch.zeros(2, 3, 64, 64)).values()]
        before, after = (each.head.classification_head(maps) for each in (old, new))
    torch.testing.assert_close(after[..., 1], before[..., 3])


def test_a_second_run_is_not_scored_on_what_the_first_learnt(first, shapes, tmp_path, caplog):
    train(tiny_shapes(tmp_path / "new", 4, seed=1), tmp_path / "run", weights=first / "run/best", **STILL)
    evaluate(tmp_path / "run", shapes, device="cpu")
    assert "Scoring 3 images" in caplog.text


def test_a_frozen_layer_is_never_left_random():
    model = build_model(tiny_config(), 2)
    state = {key: value for key, value in model.state_dict().items() if key != "backbone.body.conv1.weight"}
    transfer(model, state, "old", ["a"], ["a"])
    model.backbone.body.conv1.requires_grad_(False)
    with pytest.raises(InputError, match=r"would stay random: backbone\.body\.conv1"):
        transfer(model, state, "old", ["a"], ["a"])
