"""The published sizes of the DETRs, and their authors' settings."""

import pytest
import torch
from torch import nn

import tpu_detection
from tests.detrs import ARCHITECTURES, stock_detr, stock_processor
from tests.models.detr.test_saved import planned, save
from tpu_detection.config import parse_config
from tpu_detection.config.families import detr_sizes
from tpu_detection.config.families.registry import MODELS
from tpu_detection.errors import InputError
from tpu_detection.models.build import build_model
from tpu_detection.training.planning.request import Request

AT_ONCE = 1e-9


def config_of(name, **sections):
    return parse_config({"model": {"name": name}} | sections, "the test")


def save_like(name, folder, monkeypatch):
    """Save a tiny model, and make its layers the ones that the size `name` is known by."""
    base = MODELS[name].size_of
    suffix = name.removeprefix(f"{base}_")
    size = detr_sizes.SIZES[base][suffix]
    monkeypatch.setitem(detr_sizes.SIZES[base], suffix, size._replace(layers=ARCHITECTURES[base]))
    save(base, folder)
    return folder


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        pytest.param(name, millions, marks=[pytest.mark.slow] * (name != "d_fine_nano"))
        for name, millions in {
            **{"rt_detr_v2_r18": 20, "rt_detr_v2_r34": 31, "rt_detr_v2_r50": 42, "rt_detr_v2_r101": 76},
            **{"d_fine_nano": 4, "d_fine_small": 10, "d_fine_medium": 19, "d_fine_large": 31, "d_fine_xlarge": 62},
            **{"rf_detr_nano": 30.5, "rf_detr_small": 32.1, "rf_detr_medium": 33.7, "rf_detr_large": 33.9},
            **{"rf_detr_seg_nano": 33.6, "rf_detr_seg_small": 33.7, "rf_detr_seg_medium": 35.7},
            **{"rf_detr_seg_large": 36.2, "rf_detr_seg_xlarge": 38.1, "rf_detr_seg_xxlarge": 38.6},
        }.items()
    ],
)
def test_a_size_has_as_many_weights_as_its_authors_state(name, millions):
    with torch.device("meta"):
        model = build_model(config := config_of(name), 81)
    assert sum(each.numel() for each in model.parameters()) / 1e6 == pytest.approx(millions, abs=1)
    assert model.inputs == config.model.inputs


def test_each_size_is_known_by_its_layers_and_by_its_weights():
    for name, kind in MODELS.items():
        if kind.size_of:
            assert detr_sizes.published_size(kind.size_of, config_of(name).model.options.architecture) == name
            assert detr_sizes.published_size(kind.size_of, {}, kind.hub_weights) == name
            assert Request(None, {"model.name": name}).with_hub_weights().weights_place == kind.hub_weights


@pytest.mark.parametrize(
    ("name", "asked", "rates", "trains_all"),
    [
        ("d_fine_xlarge", None, (2.5e-4, 0.01), False),
        ("d_fine_medium", "d_fine", (2e-4, 0.1), True),
        ("rt_detr_v2_r34", "rt_detr_v2_r34", (1e-4, 0.5), True),
    ],
)
def test_weights_bring_the_settings_of_their_size(name, asked, rates, trains_all, shapes, tmp_path, monkeypatch):
    weights = save_like(name, tmp_path / "model", monkeypatch)
    config = planned(shapes, tmp_path / "run", weights=weights, model=asked)
    assert (config.model.name, config.optimizer.lr, config.optimizer.backbone_lr_scale) == (name, *rates)
    backbone = build_model(config, 4).backbone
    assert any(isinstance(each, nn.BatchNorm2d) for each in backbone.modules()) == trains_all
    assert all(each.requires_grad for each in backbone.parameters()) == trains_all
    assert tpu_detection.load(weights).optimizer_settings["backbone_lr_scale"] == rates[1]


def test_frozen_stages_keep_their_statistics(shapes, tmp_path, monkeypatch):
    weights, frozen = save_like("d_fine_small", tmp_path / "model", monkeypatch), {"model.trainable_backbone_layers": 2}
    options = planned(shapes, tmp_path / "run", weights=weights, overrides=frozen).model.options
    assert options.architecture["freeze_backbone_batch_norms"]


@pytest.mark.parametrize(
    ("name", "key", "saved", "authors"), [("detr", "auxiliary_loss", False, True), ("rf_detr", "dropout", 0.1, 0)]
)
def test_the_authors_settings_replace_those_of_transformers(name, key, saved, authors, shapes, tmp_path):
    stock_detr(name, **{key: saved}).save_pretrained(weights := tmp_path / "model")
    stock_processor(name).save_pretrained(weights)
    for overrides, expected in [({}, authors), ({f"model.options.architecture.{key}": saved}, saved)]:
        config = planned(shapes, tmp_path / "run", weights=weights, overrides=overrides)
        assert config.model.options.architecture[key] == expected


def test_a_run_keeps_its_name_and_norms_however_it_is_resumed(shapes, tmp_path, monkeypatch):
    save("d_fine", weights := tmp_path / "model")
    config = {"model": {"name": "d_fine", "weights": str(weights)}}
    tpu_detection.train(shapes, tmp_path / "run", config=config, device="cpu", max_hours=AT_ONCE)
    before = tpu_detection.load_config(tmp_path / "run/config.yaml")
    save_like("d_fine_small", weights, monkeypatch)
    for same in (config, tmp_path / "run/config.yaml"):
        after = planned(shapes, tmp_path / "run", config=same)
        assert (after.model, after.optimizer) == (before.model, before.optimizer)


@pytest.mark.parametrize("name", ["rt_detr_v2", "d_fine"])
def test_a_config_still_began_the_run_that_got_the_first_default(name):
    stored = config_of(name, optimizer={"backbone_lr_scale": 0.1})
    digest = Request.of(stored, {}).digest
    assert all(Request.of(each, {}).began(digest, stored) for each in ({"model": {"name": name}}, config_of(name)))
    assert not Request.of(config_of(name, optimizer={"backbone_lr_scale": 0.3}), {}).began(digest, stored)


def test_an_unknown_size_is_answered_with_that_models_sizes_alone():
    with pytest.raises(InputError, match=r"Use d_fine, (d_fine_\w+, ){5}or another in docs/models.md"):
        config_of("dfine-xl")
