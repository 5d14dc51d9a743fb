import json
import re
import shutil
from dataclasses import replace

import pytest

import tpu_detection
from tests.tiny_runs import tiny_config, tiny_shapes, untrained_run
from tpu_detection import cli
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.identity.history import History
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.splitting.saved_split import SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.inference.scoring.compare import compare
from tpu_detection.inference.scoring.compared_models import differing, settings_in, short_names
from tpu_detection.inference.scoring.evaluate import evaluate
from tpu_detection.runs.run_folder import RunRecord
from tpu_detection.storage.location import Location

CLASSES = ("<b>=1+1", "猫", "bell\a")
IMAGES = 24


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    def rename(document):
        for category, name in zip(document["categories"], CLASSES, strict=True):
            category["name"] = name
        document["annotations"][-1]["iscrowd"] = 1

    return tiny_shapes(tmp_path_factory.mktemp("data"), IMAGES, rename)


def write_split(folder, data, trained):
    """Record that the images with these ids were trained on."""
    (split,) = read_dataset(data).splits.values()
    sides = [tuple(each for each in split.records if (each.image_id in trained) == side) for side in (True, False)]
    saved = SavedSplit.of(*(replace(split, records=side) for side in sides))
    (folder / "split.json").write_text(replace(saved, digests=History().extended(*sides)).to_json())


def results(folder, data, finds=lambda _: True, trained=(), masks=True):
    """Write the results of a model that finds the objects that `finds` accepts, and nothing else."""
    objects = json.loads((data / "annotations.json").read_text())["annotations"]
    keys = ("image_id", "category_id", "bbox", *["segmentation"] * masks)
    kept = [each for each in objects if finds(each) and each["image_id"] not in trained]
    folder.mkdir(parents=True)
    (folder / "results.json").write_text(
        json.dumps([{key: each[key] for key in keys} | {"score": 0.9} for each in kept])
    )
    if trained:
        write_split(folder, data, trained)
    return folder / "results.json"


def run(folder, data, name="fasterrcnn", trained=(), names=CLASSES[:2], **settings):
    untrained_run(folder, name)
    manifest = json.loads((folder / "checkpoint.json").read_text())
    manifest["config"]["data"] |= settings
    (folder / "checkpoint.json").write_text(json.dumps(manifest | {"classes": names}))
    write_split(folder, data, trained)
    return folder


@pytest.fixture
def no_detecting(monkeypatch):
    monkeypatch.setattr("tpu_detection.inference.scoring.model_outcome.detect", lambda *_: pytest.fail("It detected."))


def test_a_lost_class_is_clear_and_the_others_are_not(data, tmp_path, capsys):
    first = results(tmp_path / "a", data, lambda each: each["id"] != 1 or each["category_id"] == 2)
    second = results(tmp_path / "b", data, lambda each: each["category_id"] != 2, masks=False)
    arguments = ["compare", str(first), str(second), "--data", str(data), "--report", str(tmp_path / "page.html")]
    assert cli.main([*arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result == compare([first, second], data)
    a, b = result["models"]
    for name, file in ((a, first), (b, second)):
        for key in ("box_ap", "box_ap50"):
            assert result["scores"][key][name]["value"] == pytest.approx(evaluate(file, data)[key])
    assert list(result["scores"]["mask_ap"]) == [a]
    lost = {"value": 0, "difference": -100, "interval": [-100, -100], "clear": True}
    assert result["classes"]["猫"]["box_ap"][b] == lost
    assert [each["box_ap"][b]["clear"] for each in result["classes"].values()] == [False, True, False]
    worst = result["changed_images"][b]["most_worsened"]
    changes = [each["mistakes"] - each["baseline_mistakes"] for each in worst]
    assert len(worst) == 4 and changes == sorted(changes, reverse=True) and changes[-1] > 0

    assert cli.main(arguments) == 0  # It replaces its own page.
    text, page = capsys.readouterr().out, (tmp_path / "page.html").read_text(encoding="utf-8")
    for each in (text, page):
        assert f"{b} is clearly worse than {a} in box AP" in each and "clearly worse on 猫." in each
        assert "not the training seed" in each
    assert "\a" not in text and re.search(r"猫 +100\.0 +0\.0 +-100\.0 +-100\.0 to -100\.0 +worse", text)
    assert "<b>=1+1" not in page and "&lt;b&gt;=1+1" in page and "<script" not in page
    pictured = len(worst) + len(result["changed_images"][b]["most_improved"])
    assert page.count('src="data:image/jpeg') == page.count("src=") == 3 * pictured


def test_a_model_does_not_differ_from_itself(data, tmp_path):
    file = results(tmp_path / "a", data, lambda each: each["id"] % 3)
    result = compare({"x": file, "y": file}, data)
    assert result["scores"]["mask_ap"]["y"].items() >= {"difference": 0, "clear": False}.items()
    assert result["scores"]["mask_ap"]["y"]["interval"] == [0, 0] and result["changed_images"]["y"]["worse"] == 0


def test_no_image_counts_that_any_model_was_trained_on(data, tmp_path, capsys):
    # Each is perfect on the images that both held out, and only there.
    files = [
        results(tmp_path / "a", data, lambda each: each["image_id"] > 16, trained=range(1, 11)),
        results(tmp_path / "b", data, lambda each: each["image_id"] > 16, trained=range(7, 17)),
    ]
    result = compare(files, data)
    assert (result["images"], result["left_out"]["images"]) == (8, 12)
    assert [cell["value"] for cell in result["scores"]["box_ap"].values()] == [100, 100]
    assert result["scores"]["box_ap"]["b/results.json"]["interval"] is None
    assert cli.main(["compare", *map(str, files), "--data", str(data)]) == 0
    assert "leaves out 12 images" in (text := capsys.readouterr().out) and "too few to tell" in text
    named = compare(files, data, split="all")
    assert named["images"] == IMAGES and [each["trained_on"] for each in named["models"].values()] == [10, 10]


def test_models_of_other_tasks_classes_and_tiles_score_as_in_evaluate(data, tmp_path):
    """The labels become what an untrained model finds, so that its APs are not all 0."""
    trained = range(1, IMAGES - 2)
    first = run(tmp_path / "masks", data, "maskrcnn", trained)
    second = run(tmp_path / "boxes", data, "fasterrcnn", trained, CLASSES[1::-1], tile=64)
    data = shutil.copytree(data, tmp_path / "data")
    document = json.loads((data / "annotations.json").read_text())
    for model in (first, second):
        evaluate(model, data, save_results=tmp_path / "found.json", device="cpu")
        for each in json.loads((tmp_path / "found.json").read_text())[::2]:
            x, y, width, height = each["bbox"]
            outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
            label = {"id": len(document["annotations"]) + 1, "area": width * height, "segmentation": outline}
            document["annotations"].append({key: each[key] for key in ("image_id", "category_id", "bbox")} | label)
    (data / "annotations.json").write_text(json.dumps(document))

    result = compare([first, tpu_detection.load(second)], data, device="cpu")
    for name, model in {"masks": first, "model 2": second}.items():
        expected = evaluate(model, data, device="cpu")["box_ap"]
        assert result["scores"]["box_ap"][name]["value"] == pytest.approx(expected) and expected > 0
    assert result["images"] == 3 and list(result["scores"]["mask_ap"]) == ["masks"]
    assert result["settings"] == {
        "model.name": {"masks": "maskrcnn", "model 2": "fasterrcnn"},
        "data.tile": {"masks": None, "model 2": 64},
    }


def test_classes_that_a_run_dropped_are_left_out_for_all(data, tmp_path):
    narrow = run(tmp_path / "narrow", data, trained=range(1, IMAGES - 3), classes=[CLASSES[2], CLASSES[1]])
    file = results(tmp_path / "a", data, lambda each: each["category_id"] != 3)
    result = compare({"narrow": narrow, "file": file}, data, device="cpu")
    assert result["left_out"]["classes"] == [CLASSES[0]]
    assert {name: each["box_ap"]["file"]["value"] for name, each in result["classes"].items()} == {
        CLASSES[2]: 0,
        CLASSES[1]: 100,
    }


def test_every_refusal_comes_before_any_detecting(data, tmp_path, no_detecting):
    model = run(tmp_path / "run", data, trained=range(1, 13), crowds_as_objects=True)
    file, opposite = results(tmp_path / "a", data), results(tmp_path / "b", data, trained=range(13, IMAGES + 1))
    (mine := tmp_path / "mine.html").write_text("<!doctype html><p>My notes")
    alike = ReadOptions(crowds_as_objects=True)
    for models, arguments, message in [
        ([model], {}, "two or more"),
        (model, {}, "two or more"),
        ([model, 3], {}, "of type int"),
        ([model, file], {"max_detections": 0}, "at least 1"),
        ([model, tmp_path / "absent"], {}, "absent does not exist"),
        ([model, opposite], {}, r"no image to score in common \(run has 12, b/results.json has 12\)"),
        ([model, file], {}, "read the labels of .* differently.*--crowds-as-objects"),
        ([model, file], {"options": alike, "report": mine}, "never overwritten"),
        ([model, file], {"options": alike, "report": mine / "page.html"}, "not a writable folder"),
    ]:
        with pytest.raises(InputError, match=message):
            compare(models, data, device="cpu", **arguments)


@pytest.mark.parametrize(
    ("places", "names"),
    [
        (["runs/a", "runs/b/"], ["a", "b"]),
        (["x/runs/a", "y/runs/a", "y/runs/b"], ["x/runs/a", "y/runs/a", "b"]),
        (["runs/a/best", "runs/a/checkpoints/step-00000010", "runs/a"], ["a/best", "a/step-00000010", "a"]),
        (["runs/a", None, "./runs/a"], ["a", "model 2", "a (2)"]),
        (["https://me:secret@one/a?token=secret", "gs://two/a"], ["one/a", "two/a"]),
    ],
)
def test_names_are_short_and_distinct(places, names):
    assert short_names([place and Location.of(place) for place in places]) == names


def test_settings_have_no_secrets_and_no_noise(tmp_path):
    def settings(name, **sections):
        (folder := tmp_path / name).mkdir()
        record = RunRecord(request="", data_digest="", config=tiny_config(**sections))
        (folder / "run.json").write_text(record.model_dump_json())
        return settings_in(Location.of(folder))

    first = settings("a", data={"canvases": [[64, 64]]}, derived={"data.canvases": [[64, 64]]})
    second = settings(
        "b",
        model={"weights": "https://me:secret@host/w.pth?token=secret"},
        data={"workers": 3, "canvases": [[64, 96]]},
        derived={"data.canvases": [[64, 96]]},
        checkpoint={"keep": 9},
        train={"seed": 5},
    )
    assert differing({"a": first, "b": second, "results": {}}) == {
        "model.weights": {"a": None, "b": "https://host/w.pth"},
        "train.seed": {"a": 0, "b": 5},
    }
