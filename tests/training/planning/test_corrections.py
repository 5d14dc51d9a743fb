"""Limits, flips and the warm-up follow the data, whatever a config or initial weights say."""

import json
from dataclasses import replace

import pytest
import torch

from tests.detrs import ARCHITECTURES, stock_detr, stock_processor
from tests.tiny_runs import tiny_config, tiny_shapes, untrained_run
from tests.training.planning.test_derive import chosen, data
from tpu_detection import InputError, evaluate, from_transformers, load, to_torchvision, train
from tpu_detection.config import parse_config
from tpu_detection.config.families.registry import MODELS
from tpu_detection.models.build import build_model
from tpu_detection.models.limits import _places

RECIPE = "maskrcnn_r50_fpn_v5e"


def one_crowded_image(side, objects=1500):
    given = data()
    records = (*getattr(given, side).records, *data(1, objects=objects).train.records)
    return replace(given, **{side: replace(given.train, records=records)})


def with_classes(*names):
    return replace(data(), train=replace(data().train, classes=names))


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    def edit(document):
        boxes = [[x, y, 8, 8] for x in range(0, 90, 15) for y in range(0, 60, 12)]
        document["annotations"] = [{"image_id": key, "category_id": 1, "bbox": box} for key in (1, 2) for box in boxes]

    return tiny_shapes(tmp_path_factory.mktemp("crowded"), 2, edit)


@pytest.mark.parametrize(
    "name",
    [
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        "maskrcnn",
        "retinanet",
        "fcos",
        "ssd300_vgg16",
        "ssdlite320_mobilenet_v3_large",
    ],
)
def test_the_records_hold_the_models_own_limits(name):
    section = {"name": name, "backbone": "resnet18" if MODELS[name].takes_backbone else None}
    with torch.device("meta"):
        model = build_model(parse_config({"model": section}, "the test"), 2, load_weights=False)
    own = {key: holder[place] for key, (holder, place) in _places(model).items()}
    assert own == {key: limit for key, limit in MODELS[name].limits.items() if not key.endswith("_train")}


@pytest.mark.parametrize("side", ["train", "val"])
@pytest.mark.parametrize("config", [None, RECIPE, "ssd300_vgg16", "pennfudan_fcos_r18"])
def test_one_crowded_image_raises_the_limits_of_inference_alone(config, side):
    plain, model = chosen(data(), config).model, chosen(one_crowded_image(side), config).model
    for key in model.type.limits:
        limit = getattr(model.options, key)
        assert limit == getattr(plain.options, key) if key.endswith("_train") else limit > 1500


def test_a_recipe_stays_as_it_is_on_data_like_cocos():
    config = chosen(data(30_000, objects=93), "maskrcnn_resnet50_fpn")
    assert not config.model.options.model_dump(exclude_none=True)
    assert (config.schedule.warmup_steps, config.augment.horizontal_flip) == (1000, 0.5)


def test_a_run_that_has_begun_keeps_its_settings():
    given = replace(one_crowded_image("train"), train=with_classes("left").train, val=one_crowded_image("val").val)
    earlier = chosen(data(), RECIPE, {"schedule.warmup_steps": 1000})
    assert not chosen(given, RECIPE, earlier=earlier).differences(earlier)
    fresh = chosen(given, RECIPE)
    assert len(fresh.differences(earlier)) == 5 and not chosen(given, RECIPE, earlier=fresh).differences(fresh)


@pytest.mark.parametrize(
    ("flags", "steps"),
    [({}, 416), ({"train.epochs": 5}, 80), ({"train.max_steps": 100}, 20), ({"schedule.warmup_steps": 900}, 900)],
)
def test_a_recipes_warm_up_fits_the_run(flags, steps):
    assert chosen(data(5120), RECIPE, flags).schedule.warmup_steps == steps


@pytest.mark.parametrize("config", [None, "pennfudan_r18"])
def test_classes_with_a_side_are_flipped_only_by_a_flag(config):
    sided = with_classes("turn_left")
    assert chosen(sided, config).augment.horizontal_flip == 0
    assert chosen(sided, config, {"augment.horizontal_flip": 0.5}).augment.horizontal_flip == 0.5


def test_a_runs_config_flips_other_classes_again():
    assert chosen(data(), chosen(with_classes("turn_left"))).augment.horizontal_flip == 0.5


def test_evaluate_makes_room_and_leaves_the_model_as_it_was(crowded, tmp_path):
    model, found = load(untrained_run(tmp_path / "run", "fasterrcnn")), tmp_path / "found.json"
    evaluate(model, crowded, classes=["circle", "square"], split="all", device="cpu", save_results=found)
    assert len(json.loads(found.read_text())) >= 2 * 30 and model.outputs.max_detections == 4


def test_a_passed_model_gets_room_and_the_metrics_record_the_scorers_limit(crowded, tmp_path):
    model = to_torchvision(build_model(tiny_config("fasterrcnn"), 4))
    train(crowded, tmp_path, model=model, max_steps=1, device="cpu")
    assert model.roi_heads.detections_per_img >= 30
    assert json.loads((tmp_path / "metrics.json").read_text())["max_detections"] == 100


@pytest.mark.parametrize(
    ("name", "table", "groups", "queries"),
    [("detr", "query_position_embeddings", 1, 40), ("rf_detr", "query_feat", 2, 36)],
)
def test_learned_queries_grow_and_keep_the_trained_ones(name, table, groups, queries, crowded, tmp_path):
    stock = stock_detr(name, ("circle",))
    stock.save_pretrained(tmp_path / "saved")
    stock_processor(name).save_pretrained(tmp_path / "saved")
    train(crowded, tmp_path / "run", weights=tmp_path / "saved", max_steps=1, lr=1e-12, device="cpu")
    model = load(tmp_path / "run")
    new, old = (getattr(each, table).weight.unflatten(0, (groups, -1)) for each in (model, stock.model))
    assert model.outputs.max_detections == queries
    torch.testing.assert_close(new[:, :10], old)
    assert new[:, 10:].std().item() == pytest.approx(old.std().item(), rel=0.3)


def test_a_crowded_image_adds_picked_queries_only_to_its_own_step():
    options = {"architecture": ARCHITECTURES["rt_detr_v2"], "min_size": 96, "max_size": 192}
    config = chosen(one_crowded_image("train", 70), {"model": {"name": "rt_detr_v2", "options": options}})
    model = build_model(config, 2)
    counts = []
    model.enc_bbox_head.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1]))
    target = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
    for model.object_slots in (8, 72):
        model([torch.rand(3, 96, 192)] * 2, [target] * 2)
    assert counts == [10, 90] and model.outputs.max_detections == 90


def test_queries_that_cannot_grow_are_refused(crowded, tmp_path):
    model = from_transformers(stock_detr("detr", ("circle", "square", "triangle")), stock_processor("detr"))
    with pytest.raises(InputError, match="30 objects, and the model has 10 queries"):
        train(crowded, tmp_path, model=model, max_steps=1, device="cpu")
    with pytest.raises(InputError, match=r"30 objects.*--max-detections 10"):
        evaluate(model, crowded, device="cpu")
    assert evaluate(model, crowded, device="cpu", max_detections=10)["box_ar"] <= 100 / 3
