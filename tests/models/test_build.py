import logging

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torchvision
from torchvision.models import WeightsEnum
from torchvision.ops import FrozenBatchNorm2d

from tests.tiny_runs import tiny_config
from tpu_detection.config import parse_config
from tpu_detection.errors import InputError
from tpu_detection.models.build import build_model

MOBILENET = "fasterrcnn_mobilenet_v3_large_320_fpn"


def config_of(**model):
    return parse_config({"model": model}, "the test")


def layout(model):
    """Each tensor's shape, whether it trains, and each frozen norm's epsilon."""
    return (
        {key: (value.shape, value.requires_grad) for key, value in model.state_dict(keep_vars=True).items()},
        {key: each.eps for key, each in model.named_modules() if isinstance(each, FrozenBatchNorm2d)},
    )


@pytest.fixture(scope="module")
def resnet18(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), path)
    return path


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("fasterrcnn_resnet50_fpn", {"weights": "DEFAULT"}),
        ("fasterrcnn_resnet50_fpn_v2", {"weights": "COCO_V1", "trainable_backbone_layers": 0}),
        ("maskrcnn_resnet50_fpn", {"weights_backbone": "IMAGENET1K_V1", "trainable_backbone_layers": 5}),
        ("maskrcnn_resnet50_fpn_v2", {}),
        ("keypointrcnn_resnet50_fpn", {"weights": "COCO_LEGACY", "trainable_backbone_layers": 4}),
        ("fasterrcnn_mobilenet_v3_large_fpn", {"weights": "COCO_V1"}),
        (MOBILENET, {"weights_backbone": "IMAGENET1K_V1", "trainable_backbone_layers": 5}),
    ],
)
def test_without_a_download_the_architecture_is_torchvisions(name, arguments, monkeypatch):
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: {})
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
    for initialiser in ("kaiming_uniform_", "kaiming_normal_"):  # Most of the time, and no part of the layout.
        monkeypatch.setattr(torch.nn.init, initialiser, lambda *_, **__: None)
    theirs = torchvision.models.get_model(name, **({"weights_backbone": None} | arguments))
    classes = theirs.roi_heads.box_predictor.cls_score.out_features
    assert layout(build_model(config_of(name=name, **arguments), classes, load_weights=False)) == layout(theirs)


def test_backbone_weights_from_the_hub_and_from_a_file(resnet18, monkeypatch):
    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *names: asked.append(names) or resnet18)
    expected = safetensors.torch.load_file(resnet18)["layer4.1.conv2.weight"]
    for source in ("timm/resnet18.a1_in1k", str(resnet18)):
        body = build_model(tiny_config(model={"weights_backbone": source, "stages": None}), 2).backbone.body
        assert torch.equal(body.layer4[1].conv2.weight, expected)
        assert body.layer2[0].conv1.weight.requires_grad and not body.layer1[0].conv1.weight.requires_grad
    assert asked == [("timm/resnet18.a1_in1k", "model.safetensors")]


def test_coco_weights_for_other_classes_get_new_predictors(monkeypatch, caplog):
    state = torchvision.models.get_model(MOBILENET, weights_backbone=None).state_dict()
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: state)
    with caplog.at_level(logging.INFO, "tpu_detection"):
        model = build_model(config_of(name=MOBILENET, weights="COCO_V1"), 3)
    assert model.roi_heads.box_predictor.cls_score.out_features == 3
    assert torch.equal(model.roi_heads.box_head.fc7.weight, state["roi_heads.box_head.fc7.weight"])
    assert "predictors are replaced" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("IMAGENET1K_V1", "Cannot download.*offline.*local .safetensors"),
        ("timm/resnet18.a1_in1k", "Cannot download.*offline.*local .safetensors"),
        ("imagenet", "no weights 'imagenet'. Use one of IMAGENET1K_V1"),
        ("absent.safetensors", "Cannot read the weights in absent.safetensors"),
    ],
)
def test_weights_out_of_reach_name_the_way_out(source, message, monkeypatch):
    def refuse(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(WeightsEnum, "get_state_dict", refuse)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(InputError, match=f"(?s){message}"):
        build_model(tiny_config(model={"weights_backbone": source}), 2)


def test_weights_of_another_backbone_are_refused(resnet18):
    with pytest.raises(InputError, match="do not fit resnet34"):
        build_model(tiny_config(model={"backbone": "resnet34", "weights_backbone": str(resnet18)}), 2)
