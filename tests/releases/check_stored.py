"""Today's code opens what a release stored. `.ci/releases` makes the folder RELEASE_FOLDER, and runs this."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import tpu_detection
from tests.releases.store import FORMATS, dataset, outputs_of, pixels_of, pretrained_runs
from tests.releases.surface import surface
from tests.tiny_runs import logged_losses

STORED = Path(os.environ["RELEASE_FOLDER"])
DATA, CONFIG = STORED / "data", STORED / "config.yaml"
RELEASED, REQUIRED = set((STORED / "surface.txt").read_text().splitlines()), " is required"

has_pretrained = pytest.mark.skipif(not (STORED / "pixels.pickle").exists(), reason="The first release had none.")


def train(out, data=DATA, **options):
    return tpu_detection.train(data, out, device="cpu", **options)


@pytest.mark.parametrize("name", ["finished", *FORMATS])
def test_a_run_or_export_scores_as_it_did(name):
    expected = json.loads((STORED / "scores.json").read_text())[name]
    assert expected["box_ap50"] > 20
    assert tpu_detection.evaluate(STORED / name, DATA, device="cpu") == pytest.approx(expected, abs=0.1)


def test_a_finished_run_is_not_trained_again(tmp_path):
    run = shutil.copytree(STORED / "finished", tmp_path / "run")
    assert train(run, config=CONFIG) == json.loads((STORED / "finished" / "metrics.json").read_text())


@pytest.mark.parametrize("in_place", [True, False])
def test_a_stopped_run_goes_on_as_it_would_have(tmp_path, in_place):
    if in_place:
        metrics = train(shutil.copytree(STORED / "stopped", tmp_path / "run"), config=CONFIG)
    else:
        metrics = train(tmp_path / "run", resume_from=STORED / "stopped")
    assert (metrics["resumed_from_step"], metrics["finished"]) == (1, True) and metrics["box_ap50"] > 20
    # The third loss rests on the stored momentum. Later ones drift with any change of rounding.
    assert logged_losses(tmp_path / "run")[:3] == pytest.approx(logged_losses(STORED / "finished")[:3], rel=1e-3)


def test_a_run_on_a_dataset_resumes(tmp_path):
    run = shutil.copytree(STORED / "dataset", tmp_path / "run")
    assert train(run, dataset(STORED), config=CONFIG, max_hours=1e-9)["resumed_from_step"] == 1


@pytest.mark.parametrize("name", sorted({"mask", *(file.stem for file in STORED.glob("*.model"))}))
def test_a_pickled_model_gives_what_it_gave(name):
    stored = torch.load(STORED / f"{name}.model", weights_only=False)
    torch.testing.assert_close(outputs_of(stored["model"], STORED), stored["outputs"], rtol=1e-4, atol=1e-4)


def test_a_pickled_model_trains_on_a_pickled_batch():
    model = torch.load(STORED / "mask.model", weights_only=False)["model"]
    batch, config, pooler = torch.load(STORED / "rest.pickle", weights_only=False)
    assert all(loss.isfinite() for loss in model.train()(*batch).values())
    assert config.updated().to_yaml() == tpu_detection.load_config(CONFIG).to_yaml()
    assert type(pooler) is tpu_detection.ops.RoIAlign


@pytest.mark.skipif(not (STORED / "others.pickle").exists(), reason="The first release had none of these.")
def test_pickled_predictions_options_and_configs_open():
    (found,), options, configs = torch.load(STORED / "others.pickle", weights_only=False)
    (again,) = tpu_detection.predict(STORED / "finished", DATA / "shapes_0001.png", device="cpu")
    assert list(found.names) == list(again.names) and found.boxes == pytest.approx(again.boxes, abs=0.01)
    assert options == tpu_detection.ReadOptions(format="coco")
    for config in configs.values():
        assert type(config.updated().model.options) is type(config.model.options)


def assert_has_the_releases_pixels(model, name):
    torch.testing.assert_close(pixels_of(model, STORED), torch.load(STORED / "pixels.pickle")[name])


@has_pretrained
@pytest.mark.parametrize("name", ["timm", "detr", "passed"])
def test_a_run_from_published_weights_resumes_with_its_preprocessing(name, tmp_path):
    run, arguments = shutil.copytree(STORED / f"{name}-stopped", tmp_path / "run"), pretrained_runs(STORED)[name]
    assert tpu_detection.train(DATA, run, **arguments)["resumed_from_step"] == 1
    assert logged_losses(run) == pytest.approx(logged_losses(STORED / f"{name}-finished"), rel=1e-3)
    model = tpu_detection.load(run, model=pretrained_runs(STORED)[name].get("model"))
    assert_has_the_releases_pixels(model, name.replace("passed", "detr"))


@has_pretrained
@pytest.mark.parametrize("place", ["timm-finished", "detr-finished", "detr-export"])
def test_a_stored_model_keeps_its_preprocessing_and_passes_it_on(place, tmp_path):
    train(tmp_path / "run", weights=STORED / place, max_steps=1)
    for each in (STORED / place, tmp_path / "run"):
        assert_has_the_releases_pixels(tpu_detection.load(each), place.partition("-")[0])


def test_every_name_argument_flag_and_key_of_the_releases_manual_is_still_there():
    assert "tpu_detection.train" in RELEASED
    assert sorted(line for line in RELEASED - surface() if not line.endswith(REQUIRED)) == []


def test_nothing_released_has_gained_a_required_argument():
    def owner(line):
        return line.partition("(")[0] if "(" in line else " ".join(line.split()[:2])

    owners = set(map(owner, RELEASED))
    assert [line for line in surface() - RELEASED if line.endswith(REQUIRED) and owner(line) in owners] == []
