"""What `save_pretrained` wrote, as a checkpoint and as initial weights."""

import json

import pytest
import torch
from PIL import Image

import tpu_detection
from tests.detrs import ARCHITECTURES, stock_detr, stock_processor
from tests.export.test_formats import assert_is_private_and_replaceable, export
from tests.tiny_runs import logged_losses
from tpu_detection.cli import main
from tpu_detection.config import parse_config
from tpu_detection.errors import InputError
from tpu_detection.training.optimizer import parameter_groups

transformers = pytest.importorskip("transformers")
CLASSES = ("triangle", "dog", "circle", "square")


def save(name, folder, classes=CLASSES):
    stock = stock_detr(name, classes)
    stock.save_pretrained(folder)
    stock_processor(name).save_pretrained(folder)
    return stock.eval()


def planned(shapes, out, **arguments):
    return parse_config(tpu_detection.train(shapes, out, device="cpu", dry_run=True, **arguments)["config"], "the plan")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_predictions_are_those_of_transformers(name, tmp_path):
    stock, processor = save(name, tmp_path), stock_processor(name)
    size = {"detr": (160, 128), "rf_detr": (96, 96), "rf_detr_seg": (96, 96)}.get(name, (128, 96))  # No resizing.
    image = Image.effect_mandelbrot(size, (-2, -1, 1, 1), 20).convert("RGB")
    with torch.no_grad():
        outputs = stock(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0, [size[::-1]])
    order = expected["scores"].argsort(descending=True)
    (found,) = tpu_detection.predict(tmp_path, image, score_threshold=0, device="cpu")
    assert found.scores == pytest.approx(expected["scores"][order].numpy(), abs=1e-4)
    assert list(found.names) == [CLASSES[label] for label in expected["labels"][order]]
    inside = expected["boxes"][order].clamp(min=0).minimum(torch.tensor(size * 2))
    assert found.boxes == pytest.approx(inside.numpy(), abs=0.02)


def test_evaluation_matches_classes_by_name(shapes, tmp_path):
    save("detr", tmp_path / "model", ("square",))
    tpu_detection.evaluate(tmp_path / "model", shapes, device="cpu", save_results=tmp_path / "results.json")
    ids = {each["name"]: each["id"] for each in json.loads((shapes / "annotations.json").read_text())["categories"]}
    assert {each["category_id"] for each in json.loads((tmp_path / "results.json").read_text())} == {ids["square"]}
    assert ids["square"] != 1


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_training_keeps_the_rows_of_classes_with_the_same_name(name, shapes, tmp_path):
    stock = save(name, tmp_path / "model")
    settings = {"weights": tmp_path / "model", "max_steps": 1, "lr": 1e-12, "device": "cpu"}
    tpu_detection.train(shapes, tmp_path / "run", **settings)
    ours = tpu_detection.to_transformers(tpu_detection.load(tmp_path / "run"))
    assert list(ours.config.id2label.values()) == ["circle", "square", "triangle"]
    before, resized = dict(stock.named_parameters()), []
    for key, weight in ours.named_parameters():
        if weight.shape != before[key].shape:
            resized.append(key)
        rows = [2, 3, 0, 4][: len(weight)] if key in resized else slice(None)  # The last may be "no object".
        torch.testing.assert_close(weight, before[key][rows], rtol=0, atol=1e-6)
    assert resized


@pytest.mark.parametrize(
    ("name", "lr", "backbone", "ema"),
    [
        ("detr", 1e-4, 0.1, None),
        ("rt_detr_v2", 1e-4, 1.0, 0.9999),
        ("d_fine", 2e-4, 0.5, 0.9999),
        ("rf_detr", 1e-4, 1.5, 0.993),
    ],
)
def test_each_model_brings_its_own_optimiser(name, lr, backbone, ema, shapes, tmp_path):
    save(name, tmp_path / "model", ("circle", "square", "triangle"))
    for source in ({"weights": tmp_path / "model"}, {"model": tpu_detection.load(tmp_path / "model")}):
        found = planned(shapes, tmp_path / "run", **source).optimizer
        assert (found.name, found.lr, found.backbone_lr_scale, found.ema) == ("adamw", lr, backbone, ema)
        assert found.clip_norm == 0.1
    found = planned(shapes, tmp_path / "run", weights=tmp_path / "model", lr=0.5).optimizer
    assert (found.lr, found.clip_norm) == (0.5, 0.1)
    found = planned(shapes, tmp_path / "run", weights=tmp_path / "model", overrides={"optimizer.name": "sgd"}).optimizer
    assert (found.name, found.ema, found.backbone_lr_scale) == ("sgd", None, 1)


@pytest.mark.parametrize("explicit", [{}, {"name": "adamw"}, {"ema": None}])
def test_a_config_defaults_to_the_models_optimiser(explicit):
    found = parse_config({"model": {"name": "d_fine"}, "optimizer": explicit}, "the test").optimizer
    assert (found.name, found.lr, found.clip_norm, found.ema) == ("adamw", 2e-4, 0.1, 0.9999)


def test_the_ema_and_clipping_can_be_turned_off_for_good(shapes, tmp_path):
    save("d_fine", tmp_path / "model")
    off = {"optimizer.ema": 0, "optimizer.clip_norm": 0}
    first = planned(shapes, tmp_path / "run", weights=tmp_path / "model", overrides=off)
    (tmp_path / "config.yaml").write_text(first.to_yaml())
    found = planned(shapes, tmp_path / "run", config=tmp_path / "config.yaml").optimizer
    assert (found.lr, found.clip_norm, found.ema) == (2e-4, 0, 0)


def test_weights_of_another_model_are_named(shapes, tmp_path):
    save("d_fine", tmp_path / "model")
    with pytest.raises(InputError, match=r"They were trained in a d_fine.*other weights\.\n.*start anew"):
        planned(shapes, tmp_path / "run", weights=tmp_path / "model", model="ssdlite320_mobilenet_v3_large")


def test_a_passed_model_whose_classes_are_in_another_order_keeps_each_class(shapes, tmp_path):
    model = tpu_detection.from_transformers(
        stock_detr("detr", ("square", "triangle", "circle")), stock_processor("detr")
    )
    rows = model.class_labels_classifier.weight.detach().clone()
    tpu_detection.train(shapes, tmp_path, model=model, device="cpu", max_steps=1, lr=1e-9)
    assert model.class_names[1:] == ["circle", "square", "triangle"]
    torch.testing.assert_close(model.class_labels_classifier.weight, rows[[2, 0, 1, 3]])


def test_rf_detrs_learning_rates_fall_towards_the_first_layer(shapes, tmp_path):
    save("rf_detr", tmp_path / "model")
    settings = planned(shapes, tmp_path / "run", weights=tmp_path / "model").optimizer
    groups = parameter_groups(tpu_detection.load(tmp_path / "model"), settings)
    parts = ("embeddings.cls_token", "layer.0.norm1.weight", "layer.1.norm1.weight", "decoder.layernorm.weight")
    scales = [next(group.lr_scale for name, group in groups.items() if name.endswith(part)) for part in parts]
    assert scales == pytest.approx([1.5 * 0.49 * 0.8**4, 1.5 * 0.49 * 0.8**3, 1.5 * 0.49 * 0.8**2, 0.7])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "canvas"),
    [
        ("d_fine", {"image_size": 64}, (64, 64)),
        ("d_fine", {"image_size": "64x96"}, (64, 96)),
        ("rf_detr", {"tile": 60}, (64, 64)),
        ("rt_detr_v2", {"overrides": {"model.in_channels": 1}}, (96, 128)),
    ],
    ids=str,
)
def test_flags_change_the_images(name, settings, canvas, shapes, tmp_path):
    save(name, tmp_path / "model")
    tpu_detection.train(shapes, tmp_path / "run", weights=tmp_path / "model", max_steps=1, device="cpu", **settings)
    assert tpu_detection.load(tmp_path / "run").canvases == [canvas] and logged_losses(tmp_path / "run")[0] > 0


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("rf_detr", 100, "multiple of 32, such as 128"),
        ("rf_detr", 32, "have 4 cells.*size of 64 or more"),
        ("d_fine", 32, "have 5 cells.*size of 64 or more"),
    ],
)
def test_a_size_that_the_model_cannot_take_is_refused_before_a_run_begins(name, size, message, shapes, tmp_path):
    save(name, tmp_path / "model")
    with pytest.raises(InputError, match=message):
        tpu_detection.train(shapes, tmp_path / "run", weights=tmp_path / "model", image_size=size, device="cpu")
    assert not list(tmp_path.glob("run/*.*"))


def test_a_near_miss_of_a_saved_model_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (900, 1000):
        save("detr", tmp_path / f"trainer/checkpoint-{step}")
    (tmp_path / "trainer/checkpoint-900/config.json").unlink()
    hints = {"trainer": "give trainer/checkpoint-1000", "trainer/checkpoint-900": "needs its config.json"}
    for place, hint in (hints | {"owner/name": "write hf://owner/name"}).items():
        with pytest.raises(InputError, match=hint):
            tpu_detection.load(place)


def test_a_saved_folder_can_be_exported(shapes, tmp_path, capsys):
    save("detr", tmp_path / "model")
    assert export(tmp_path / "model", "torchvision", tmp_path / "out") == 1
    assert "detr has no torchvision export" in capsys.readouterr().err
    assert export(tmp_path / "model", "transformers", tmp_path / "out", "--data", shapes) == 0
    assert_is_private_and_replaceable(tmp_path / "out")
    assert export(tmp_path / "out", "transformers", tmp_path / "out", "--overwrite") == 1
    assert "is the model to export" in capsys.readouterr().err
    scores = [tpu_detection.evaluate(tmp_path / each, shapes, device="cpu") for each in ("model", "out")]
    assert scores[0] == scores[1]
    found = transformers.pipeline("object-detection", str(tmp_path / "out"), model_kwargs={"use_kernels": False})
    assert {each["label"] for each in found(str(shapes / "shapes_0001.png"), threshold=0)} <= {*CLASSES}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "yolos", "architectures": ["YolosForObjectDetection"]}, "is a YolosForObjectDetection"),
        ({"architectures": ["DetrForSegmentation"]}, "is a DetrForSegmentation"),
        ({"auto_map": {"AutoModelForObjectDetection": "own.Model"}}, "code of its own"),
        ({"id2label": dict(enumerate(CLASSES, 1))}, "names the class 4 ('square')"),
        ({"decoder_layers": 3}, "do not fit its config.json: model.decoder.layers.2"),
        ({"num_queries": 11}, "do not fit its config.json: model.query_position"),
        ({"backbone_config": {"model_type": "timm_backbone", "backbone": "hf-hub:a/b"}}, "'hf-hub:a/b' is not"),
    ],
)
def test_what_cannot_be_loaded_is_named_and_no_code_runs(changes, message, shapes, tmp_path, capsys):
    save("detr", folder := tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    commands = [["evaluate", "--checkpoint", folder], ["train", "--weights", folder, "--out", tmp_path / "run"]]
    for command in commands:
        assert main([*map(str, command), "--data", str(shapes), "--device", "cpu"]) == 1
        assert message in capsys.readouterr().err
    assert [each.name for each in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(("channels", "more"), [(3, {}), (1, {"output_stride": 16})])
def test_a_timm_backbone_as_transformers_4_saved_it_needs_no_hub(channels, more, tmp_path, monkeypatch):
    pytest.importorskip("timm")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    backbone = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[4], num_channels=channels, **more)
    config = transformers.DetrConfig(**ARCHITECTURES["detr"] | {"backbone_config": backbone})
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path)
    stock_processor("detr").save_pretrained(tmp_path)
    file, expected = tmp_path / "config.json", tpu_detection.load(tmp_path).config.backbone_config
    older = json.loads(file.read_text()) | {"backbone": "test_resnet", "backbone_config": None}
    older |= {"use_timm_backbone": True, "backbone_kwargs": {"in_chans": channels, "out_indices": [4]} | more}
    file.write_text(json.dumps(older))
    assert tpu_detection.load(tmp_path).config.backbone_config.to_dict() == expected.to_dict()
    for changes, message in [
        ({"backbone_kwargs": {"act_layer": "gelu"}}, "act_layer in backbone_kwargs is not supported"),
        ({"use_timm_backbone": False, "backbone": "ann/resnet"}, "backbone is described on the Hub"),
    ]:
        file.write_text(json.dumps(older | changes))
        with pytest.raises(InputError, match=message):
            tpu_detection.load(tmp_path)


def test_a_tiled_model_has_no_stock_counterpart_whose_processor_would_shrink_large_images():
    model = tpu_detection.from_transformers(stock_detr("detr"))
    model.trained_tile = 64
    with pytest.raises(InputError, match=r"tiles of 64.*another --format"):
        tpu_detection.to_transformers(model)


def test_without_its_processor_a_model_can_only_be_trained_further(shapes, tmp_path):
    stock_detr("d_fine").save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=r"has no preprocessor_config\.json.*save_pretrained"):
        tpu_detection.load(tmp_path / "model")
    assert planned(shapes, tmp_path / "run", weights=tmp_path / "model").model.inputs.fixed_size == (640, 640)


@pytest.mark.slow
def test_the_published_detr_from_the_hub(shapes, tmp_path):
    try:
        stock = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", use_kernels=False)
    except OSError:
        pytest.skip("the Hugging Face Hub is out of reach")
    assert planned(shapes, tmp_path / "run", model="detr").model.weights == "hf://facebook/detr-resnet-50"
    model = tpu_detection.load("hf://facebook/detr-resnet-50")
    assert model.class_names[2] == "person" and (model.inputs.min_sizes, model.inputs.max_size) == ((800,), 1333)
    pixels = tpu_detection.ImageBatch(torch.rand(1, 3, 128, 160), torch.tensor([[128, 160]], dtype=torch.int32))
    with torch.no_grad():
        expected, (logits, boxes) = stock(model.normalize(pixels)), model.predict(pixels)
    torch.testing.assert_close([logits, boxes], [expected.logits, expected.pred_boxes], rtol=0, atol=1e-3)


def test_a_saved_folder_or_a_run_builds_its_model_once(shapes, tmp_path, monkeypatch):
    save("detr", tmp_path / "model")
    tpu_detection.train(shapes, tmp_path / "run", weights=tmp_path / "model", max_steps=1, device="cpu")
    built = []

    def counting(self, config, build=transformers.DetrModel.__init__):
        built.append(config)
        build(self, config)

    monkeypatch.setattr(transformers.DetrModel, "__init__", counting)
    loaded = [tpu_detection.load(tmp_path / place) for place in ("model", "run")]
    assert len(built) == 2
    for place in ("model", "run"):
        tpu_detection.Predictor(tmp_path / place, device="cpu")
    assert len(built) == 4
    ours, theirs = ({name for name, each in model.named_parameters() if each.requires_grad} for model in loaded)
    assert ours == theirs
