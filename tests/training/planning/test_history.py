"""What weights were trained on travels with them: through checkpoints, further runs, exports and loaded models."""

import json
import shutil

import pytest
import torch
from PIL import Image

from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection import evaluate, load, train
from tpu_detection.cli import main
from tpu_detection.errors import InputError

CONFIG = tiny_config("fasterrcnn", train={"max_steps": 1})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run on the set `b` that began from an export of a run on the set `a`. Both of those are gone."""
    folder = tmp_path_factory.mktemp("history")
    train(tiny_shapes(folder / "a"), folder / "first", config=CONFIG, device="cpu")
    flags = ["--checkpoint", folder / "first", "--format", "torchvision", "--out", folder / "export"]
    assert main(["export", *map(str, flags)]) == 0
    train(tiny_shapes(folder / "b", seed=1), folder / "second", config=CONFIG, weights=folder / "export", device="cpu")
    assert not [each for each in (folder / "export").iterdir() if b"shapes_0" in each.read_bytes()]
    shutil.copy(folder / "export/weights.pth", folder)
    shutil.copy(next(folder.glob("first/checkpoints/*/model.safetensors")), folder)
    shutil.rmtree(folder / "first"), shutil.rmtree(folder / "export")
    return folder


def scored_ids(model, data, results):
    evaluate(model, data, device="cpu", save_results=results)
    return {each["image_id"] for each in json.loads(results.read_text())}


def test_an_ancestors_images_are_not_scored(folder, tmp_path):
    assert scored_ids(folder / "second", folder / "a", tmp_path / "a.json") == {1, 4, 7}
    assert len(scored_ids(folder / "second", tiny_shapes(tmp_path / "new", seed=2), tmp_path / "new.json")) == 9


def test_a_loaded_model_knows_them_without_its_run(folder, tmp_path):
    model = load(run := shutil.copytree(folder / "second", tmp_path / "run"))
    shutil.rmtree(run)
    assert scored_ids(model, folder / "a", tmp_path / "a.json") == {1, 4, 7}
    train(folder / "a", run, config=CONFIG.updated(data={"val_every": 2}), model=model, device="cpu")
    assert json.loads((run / "split.json").read_text())["val"] == [f"shapes_000{n}.png" for n in (1, 4, 7)]


@pytest.mark.parametrize("file", ["weights.pth", "model.safetensors"])
def test_a_file_of_weights_knows_them_alone(folder, file):
    config = CONFIG.updated(data={"val_every": 2})
    plan = train(folder / "a", config=config, weights=folder / file, device="cpu", dry_run=True)["plan"]
    assert "6 to train on, 3 held out" in plan


def test_saved_detections_score_as_the_model_does(folder, tmp_path, capsys):
    def scored(*flags):
        assert main(["evaluate", "--data", str(folder / "a"), "--json", *map(str, flags)]) == 0
        return "Scoring 3 images" in capsys.readouterr().err

    model = ["--checkpoint", str(folder / "second"), "--device", "cpu"]
    assert main(["predict", *model, str(folder / "a"), "--score-threshold", "0", "--out", str(tmp_path)]) == 0
    assert scored(*model, "--save-results", tmp_path / "saved.json")
    assert scored("--results", tmp_path / "saved.json") and scored("--results", tmp_path / "predictions.json")
    with pytest.raises(InputError, match="run's own results"):
        evaluate(folder / "second", folder / "a", save_results=folder / "second/results.json")


def test_a_dataset_of_the_same_files_is_recognised(folder):
    target = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
    items = [(Image.open(folder / "a" / f"shapes_000{number}.png"), target) for number in (2, 3, 5)]
    with pytest.raises(InputError, match="trained on every image"):
        train(items, config=CONFIG, weights=folder / "second", device="cpu", dry_run=True)


@pytest.mark.parametrize("out", ["run", None])
def test_a_run_resumes_on_its_split_when_its_first_weights_are_gone(folder, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    weights = shutil.copytree(folder / "second", tmp_path / "weights")
    config = CONFIG.updated(data={"val_every": 2}, train={"max_steps": 2})
    train(folder / "a", out, config=config, weights=weights, device="cpu", max_hours=1e-9)
    if out:
        shutil.rmtree(weights)
    assert train(folder / "a", out, config=config, weights=weights, device="cpu")["resumed_from_step"] == 1
    assert scored_ids(tmp_path / (out or "runs/a"), folder / "a", tmp_path / "a.json") == {1, 4, 7}


def test_one_image_may_be_named_as_both_sides(caplog):
    items = [(torch.rand(3, 64, 96), {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])})] * 2
    assert "2 held out" in train(items, val_data=items, config=CONFIG, device="cpu", dry_run=True)["plan"]
    assert "only whether the model can learn" in caplog.text
    with pytest.raises(InputError, match="one image, in 2 copies"):
        train(items, config=CONFIG, device="cpu", dry_run=True)
