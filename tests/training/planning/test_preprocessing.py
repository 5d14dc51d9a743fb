"""Which mean, deviation and resampling a run gets."""

import json
import sys

import huggingface_hub
import pytest

from tests.training.planning.test_derive import chosen, data, on
from tpu_detection import InputSpec, Resampling
from tpu_detection.config import parse_config
from tpu_detection.runs.saved_model import SavedModel
from tpu_detection.storage.location import Location
from tpu_detection.training.planning.collect import collect, collect_for_rerun
from tpu_detection.training.planning.derive import choose_config
from tpu_detection.training.planning.request import Request

pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
DATA, IMAGENET, HALF = data(8, task="box"), InputSpec().mean, (0.5,) * 3
ON_TIMM = {"name": "fcos", "backbone": "timm/test_resnet.r160_in1k"}


@pytest.mark.parametrize(
    ("changes", "mean"),
    [
        ({}, HALF),
        ({"in_channels": 1}, (0.5,)),
        ({"in_channels": 5}, (0.5,) * 5),
        ({"options": {"image_mean": [0, 0, 0]}}, (0, 0, 0)),
        ({"weights_backbone": "random"}, IMAGENET),
        ({"backbone": "resnet34", "weights_backbone": "timm/resnet34.ra4_e3600_r224_in1k"}, HALF),
        ({"backbone": "resnet34", "weights_backbone": "timm/resnet34.a1_in1k"}, IMAGENET),
    ],
    ids=str,
)
def test_timms_weights_bring_their_mean(changes, mean):
    assert chosen(DATA, {"model": ON_TIMM | changes}).model.inputs.mean == mean


def test_without_timm_the_repository_states_the_mean(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": HALF, "std": [0.25] * 3}}))
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: tmp_path / name)
    inputs = chosen(DATA, flags={"model.backbone": "resnet34", "model.weights_backbone": "timm/own"}).model.inputs
    assert (inputs.mean, inputs.std) == (HALF, (0.25,) * 3)


@pytest.mark.parametrize(("settings", "mean"), [(None, IMAGENET), ({}, HALF), ({"do_normalize": False}, (0, 0, 0))])
def test_a_vits_processor_states_the_mean(settings, mean, tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path)
    if settings is not None:
        transformers.ViTImageProcessor(**settings).save_pretrained(tmp_path)
    assert chosen(DATA, flags={"model.backbone": f"hf://{tmp_path}"}).model.inputs.mean == mean


def test_the_mean_in_a_runs_config_follows_an_edited_backbone():
    first = chosen(DATA, {"model": ON_TIMM})
    assert chosen(DATA, first).model.inputs.mean == HALF
    assert chosen(DATA, first.updated(model={"backbone": "timm/resnet18"})).model.inputs.mean == IMAGENET


@pytest.mark.parametrize(("name", "antialias"), [("detr", True), ("d_fine", True), ("rf_detr", False)])
def test_a_new_detr_resamples_as_its_processor_would(name, antialias):
    assert chosen(DATA, {"model": {"name": name}}).model.inputs.resampling.antialias == antialias


@pytest.mark.parametrize("model", [ON_TIMM, {"name": "detr"}], ids=str)
@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_stored_run_passes_on_its_preprocessing_even_if_it_recorded_none(model, is_recorded):
    model = model | {"options": {"min_size": 64, "max_size": 96}}
    stored = chosen(DATA, {"model": model})
    if not is_recorded:
        absent = dict.fromkeys(["backbone_mean", "backbone_std", "resampling"])
        stored = parse_config(stored.model_dump() | {"model": stored.model.model_dump() | absent, "derived": {}}, "it")
        assert (stored.model.inputs.mean, stored.model.inputs.resampling) == (IMAGENET, Resampling())
    weights = SavedModel("checkpoint", "run", Location.of("run"), config=stored)
    request = Request.of({"model": model}, {})
    for settings, earlier in [
        (collect_for_rerun(request, stored), stored),
        (collect(Request.of(stored, {})), stored),
        (collect(Request.of(None, {"model.weights": "./run"}), weights), None),
        (collect(Request.of({"model": model}, {"model.weights": "./run"}), weights), None),
    ]:
        assert choose_config(DATA, on("cpu"), settings, earlier).model.inputs == stored.model.inputs
