"""The backbones, anchors and input channels that a config can name."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import tifffile
import torch
import torchvision
from PIL import Image

import tpu_detection
from tests.conformance.test_models import batch, losses_and_gradients_of
from tests.detectors import assert_one_program, assert_same_training, inference_step, train_step
from tests.export.test_formats import export
from tests.families import small_config
from tests.tiny_runs import tiny_shapes
from tpu_detection import InputError
from tpu_detection.models.build import build_model

CPU = torch.device("cpu")


def on(backbone, name="retinanet", **model):
    return small_config(name, model={"backbone": backbone, "stages": None} | model)


@pytest.fixture(scope="module", params=["vit", "dinov2"])
def vit_folder(request, tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    patch = 14 if request.param == "dinov2" else 16
    config = transformers.AutoConfig.for_model(request.param, patch_size=patch, image_size=3 * patch, **sizes)
    folder = tmp_path_factory.mktemp(request.param)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def assert_xla_trains_as_the_cpu(config, xla):
    def model():
        torch.manual_seed(0)
        return build_model(config, 3, load_weights=False)

    batches = [model().pad(*batch((3, 1), seed)) for seed in range(2)]
    on_cpu, on_xla, found = train_step(model(), CPU), train_step(model(), xla), []
    expected = [losses_and_gradients_of(on_cpu, each) for each in batches]
    with tpu_detection.audit(lines=False) as report:
        for each in batches:
            found.append(losses_and_gradients_of(on_xla, each))
            report.step()
    assert_one_program(report, 2)
    assert_same_training(found[1], expected[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "swin_tiny_patch4_window7_224"])
def test_a_timm_backbone_on_xla(name, xla, monkeypatch):
    pytest.importorskip("timm")
    monkeypatch.setattr("timm.layers.drop.drop_path", lambda x, *_: x)  # Devices draw different numbers.
    assert_xla_trains_as_the_cpu(on(f"timm/{name}"), xla)


def test_a_pretrained_vit_switches_modes_on_xla(vit_folder, xla):
    model = build_model(on(f"hf://{vit_folder}"), 3).to(xla)
    assert not model.eval().backbone.body.vit.training and model.train().backbone.body.vit.training


@pytest.mark.slow
def test_a_vit_on_xla(vit_folder, xla):
    assert_xla_trains_as_the_cpu(on(f"hf://{vit_folder}"), xla)


@pytest.mark.parametrize("name", ["maskrcnn", "fcos"])
@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit", "swin_tiny_patch4_window7_224"]
)
def test_a_timm_backbone_takes_any_canvas(backbone, name):
    pytest.importorskip("timm")
    model = build_model(on(f"timm/{backbone}", name, weights_backbone="random"), 3)
    for size in [(64, 96), (160, 64)]:
        maps = model.backbone(torch.zeros(2, 3, *size)).values()
        strides = [4, 8, 16, 32, 64] if name == "maskrcnn" else [8, 16, 32, 64, 128]
        assert [each.shape[1:] for each in maps] == [(32, *(-(-side // stride) for side in size)) for stride in strides]


def test_timm_loads_its_weights_and_stages_freeze(tmp_path):
    timm = pytest.importorskip("timm")
    classifier = timm.create_model("test_efficientnet")
    safetensors.torch.save_file(classifier.state_dict(), tmp_path / "weights.safetensors")
    settings = {"weights_backbone": str(tmp_path / "weights.safetensors"), "trainable_backbone_layers": 2}
    body = build_model(on("timm/test_efficientnet", **settings), 3).backbone.body.train()
    pixels = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(body(pixels)[-1], classifier.eval().blocks(classifier.bn1(classifier.conv_stem(pixels))))
    assert {name[:8] for name, each in body.named_parameters() if each.requires_grad} == {"blocks.3", "blocks.4"}
    with pytest.raises(InputError, match="try timm/convnext_tiny"):
        build_model(on("timm/convnext_tny"), 3)


def test_a_vits_run_loads_without_its_source(vit_folder, shapes, tmp_path, capsys):
    source = shutil.copytree(vit_folder, tmp_path / "vit")
    config = on(f"hf://{source}", trainable_backbone_layers=0)
    tpu_detection.train(shapes, tmp_path / "run", config=config, device="cpu")
    stored = safetensors.torch.load_file(source / "model.safetensors")
    shutil.rmtree(source)
    model = tpu_detection.load(tmp_path / "run")
    assert model.backbone.body.vit.embeddings.cls_token.equal(stored["embeddings.cls_token"])
    assert inference_step(model, CPU)(model.pad(batch()[0])[0]).valid.any()
    assert export(tmp_path / "run", "torchvision", tmp_path / "export") == 1
    assert "has no torchvision export. Use one of: pt2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "classifier", "layers"),
    [
        ("fcos_resnet50_fpn", "ResNet50_Weights", None),
        ("retinanet_resnet50_fpn_v2", "ResNet50_Weights", 1),
        pytest.param("ssd300_vgg16", "VGG16_Weights", None, marks=pytest.mark.slow),
        ("ssdlite320_mobilenet_v3_large", "MobileNet_V3_Large_Weights", 2),
    ],
)
def test_a_classifiers_weights_land_and_freeze_as_in_torchvision(name, classifier, layers, monkeypatch):
    state = torchvision.models.get_model(classifier.removesuffix("_Weights").lower()).state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: dict(state))
    settings = {"weights_backbone": "IMAGENET1K_V1", "trainable_backbone_layers": layers}
    ours = build_model(small_config(name, model=settings), 3)
    stock = torchvision.models.get_model(name, weights=None, num_classes=3, **settings)
    own, theirs = (
        {key: (each.shape, each.requires_grad) for key, each in model.state_dict(keep_vars=True).items()}
        for model in (ours, stock)
    )
    assert own == theirs
    loaded = [key for key in own if key.startswith(("backbone.body", "backbone.features", "backbone.extra.0.1."))]
    loaded = [key for key in loaded if "lite" not in name or "extra" not in key]
    assert loaded and all(ours.state_dict()[key].equal(stock.state_dict()[key]) for key in loaded)


@pytest.mark.parametrize("name", ["fasterrcnn_mobilenet_v3_large_fpn", "retinanet"])
def test_anchors_from_the_config(name):
    sizes = [[8, 12], [16, 24], [32, 48], [64, 96]][: 4 if name == "retinanet" else 3]
    model = build_model(small_config(name, model={"options": {"anchor_sizes": sizes, "aspect_ratios": [3]}}), 3)
    generator = getattr(model, "rpn", model).anchor_generator
    assert generator.cell_anchors[1].tolist() == [[-5, -14, 5, 14], [-7, -21, 7, 21]]
    assert all(loss.isfinite() for loss in model(*batch()).values())


@pytest.mark.parametrize(("channels", "suffix"), [(1, "png"), (4, "png"), (6, "tif")])
def test_images_with_other_channels(channels, suffix, tmp_path):
    def rewrite(document):
        for image in document["images"]:
            pixels = np.array(Image.open(data / image["file_name"]))[:, :, np.arange(channels) % 3]
            pixels[:, :, -1] //= 2
            (data / image["file_name"]).unlink()
            image["file_name"] = image["file_name"].replace("png", suffix)
            if suffix == "png":
                Image.fromarray(pixels.squeeze()).save(data / image["file_name"])
            else:
                planes = pixels.transpose(2, 0, 1).astype(np.uint16) * 257
                tifffile.imwrite(data / image["file_name"], planes, photometric="minisblack", planarconfig="separate")
            written.append(pixels)

    data, run, written = tmp_path / "data", tmp_path / "run", []
    tiny_shapes(data, edit=rewrite)
    config = small_config("retinanet", model={"in_channels": channels})
    tpu_detection.train(data, run, config=config, device="cpu")
    assert export(run, "torchvision", tmp_path / "export", "--data", data) == 0
    (expected,) = tpu_detection.load(run)([torch.tensor(written[0]).permute(2, 0, 1)])
    for source in (run, tmp_path / "export"):
        (found,) = tpu_detection.predict(source, min(data.glob(f"*.{suffix}")), score_threshold=0, device="cpu")
        assert found.scores.tolist() == pytest.approx(expected["scores"][expected["labels"] > 0].tolist(), abs=1e-6)
    assert (
        json.loads((tmp_path / "export" / "export.json").read_text())["files"][0]["inputs"][0]["shape"][0] == channels
    )

    target = {"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1])}
    dataset = [(torch.tensor(each).permute(2, 0, 1), target) for each in written]
    assert tpu_detection.train(dataset, tmp_path / "from_dataset", config=config, device="cpu")["finished"]
    if channels == 6:
        with pytest.raises(InputError, match=r"have 6 bands.*Set model.in_channels to 6"):
            tpu_detection.train(data, tmp_path / "rgb", config=small_config("retinanet"), device="cpu")


def test_the_narrowest_fcos_takes_one_small_image():
    model = build_model(small_config("fcos"), 3).eval()
    model.score_threshold, image = 0, torch.rand(3, 64, 64)
    torch.testing.assert_close(model([image])[0]["scores"], model([image, image])[0]["scores"], atol=1e-4, rtol=0)
