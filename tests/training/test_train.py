import json
import re
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.tiny_runs import add_keypoints, drop_masks, logged_losses, tiny_config, tiny_shapes
from tpu_detection import load
from tpu_detection.config import load_config
from tpu_detection.data.for_training import Needs, from_datasets
from tpu_detection.data.options import ReadOptions
from tpu_detection.errors import InputError
from tpu_detection.inference.scoring.evaluate import evaluate
from tpu_detection.inference.step import InferenceStep
from tpu_detection.runtime.audit import Audit
from tpu_detection.training import monitors
from tpu_detection.training.api import train
from tpu_detection.training.loop import Trainer
from tpu_detection.training.step import TrainStep


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(shapes, folder, config=tiny_config(train={"epochs": 2, "max_steps": 4}), device="cpu")
    return folder


def detections(run, data, tmp_path, **arguments):
    evaluate(run, data, device="cpu", save_results=tmp_path / "found.json", **arguments)
    return read_json(tmp_path / "found.json")


def test_the_run_folder(run):
    metrics = read_json(run / "metrics.json")
    assert {"box_ap", "box_ap50", "mask_ap", "mask_ap50", "compiles", "fallbacks", "step_seconds"} < metrics.keys()
    rows = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows if "loss" in row] == [1, 2, 3, 4]
    assert [row["step"] for row in rows if "mask_ap" in row] == [3, 4]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-00000003", "step-00000004"]
    assert (metrics["devices"], metrics["resumed_from_step"], metrics["finished"]) == (1, 0, True)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [each.value for each in board.Scalars("train/loss")] == pytest.approx(logged_losses(run))
    assert {"train/lr", "train/images_per_second", "train/waiting_share", "validation/mask_ap"} < {
        *board.Tags()["scalars"]
    }
    assert read_json(run / "split.json")["val"] == ["shapes_0001.png", "shapes_0004.png", "shapes_0007.png"]
    assert "triangle" in (run / "report.html").read_text(encoding="utf-8")


def test_the_saved_config_repeats_the_run_and_another_seed_does_not(run, shapes, tmp_path):
    train(shapes, tmp_path, config=run / "config.yaml", device="cpu")
    assert logged_losses(tmp_path) == logged_losses(run)
    train(shapes, tmp_path, config=run / "config.yaml", device="cpu", seed=1, max_steps=1, overwrite=True)
    assert logged_losses(tmp_path)[0] != logged_losses(run)[0]
    assert read_json(tmp_path / "split.json") == read_json(run / "split.json")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]


@pytest.mark.parametrize(
    ("name", "edit", "tasks"),
    [("fasterrcnn", drop_masks, {"box_ap"}), ("keypointrcnn", add_keypoints, {"box_ap", "keypoint_ap"})],
)
def test_box_and_keypoint_models(name, edit, tasks, tmp_path):
    data = tiny_shapes(tmp_path / "data", edit=edit)
    metrics = train(data, tmp_path / "run", config=tiny_config(name), device="cpu")
    assert {key for key in metrics if key.endswith("_ap")} == tasks
    assert detections(tmp_path / "run", data, tmp_path) == read_json(tmp_path / "run" / "results.json") != []


def test_evaluate_finds_the_held_out_images_after_a_move(run, shapes, tmp_path):
    moved = shutil.copytree(shapes, tmp_path / "moved")
    alone = shutil.copytree(run / "checkpoints" / "step-00000004", tmp_path / "checkpoint")
    assert detections(alone, moved, tmp_path) == read_json(run / "results.json") != []
    assert len({each["image_id"] for each in detections(run, moved, tmp_path, split="all")}) == 9


def test_evaluate_leaves_out_training_images_of_a_changed_data_set(run, tmp_path, caplog):
    caplog.set_level("INFO", "tpu_detection")
    fewer = tiny_shapes(tmp_path / "fewer", count=5)
    assert {each["image_id"] for each in detections(run, fewer, tmp_path)} == {1, 4}
    assert "Leaving out 3 images" in caplog.text


def test_evaluate_matches_classes_by_name(run, tmp_path):
    ids = {1: 30, 2: 10, 3: 20}

    def renumber(document):
        document["categories"] = [each | {"id": ids[each["id"]]} for each in document["categories"]]
        for each in document["annotations"]:
            each["category_id"] = ids[each["category_id"]]

    expected = [each | {"category_id": ids[each["category_id"]]} for each in read_json(run / "results.json")]
    assert detections(run, tiny_shapes(tmp_path / "data", edit=renumber), tmp_path) == expected


def test_evaluate_takes_a_model_and_refuses_foreign_classes(run, shapes, tmp_path):
    model = load(run)
    assert model.class_names == ["__background__", "circle", "square", "triangle"] and not model.training
    assert "mask_ap" not in evaluate(model, tiny_shapes(tmp_path, 2, drop_masks), device="cpu")
    with pytest.raises(InputError, match="no name in common"):
        evaluate(model, shapes, classes=["cat", "dog", "owl"], device="cpu")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-9], "model.safetensors is damaged"),
        ("checkpoint.json", lambda content: content[:-9], "damaged"),
        ("checkpoint.json", lambda content: content.replace(b'"version": 1', b'"version": 7', 1), "version 7"),
        ("checkpoint.json", lambda content: content.replace(b'"circle",', b""), "does not fit"),
    ],
)
def test_a_damaged_checkpoint_is_named(run, tmp_path, name, damage, message):
    folder = shutil.copytree(run / "checkpoints" / "step-00000004", tmp_path / "copy")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        load(folder)


def test_an_earlier_run_is_kept_unless_a_valid_run_may_overwrite_it(run, shapes, tmp_path):
    with pytest.raises(InputError, match="--overwrite"):
        train(shapes, run, config=tiny_config(), device="cpu")
    with pytest.raises(InputError, match="no such file"):
        train(tmp_path / "absent", run, config=tiny_config(), device="cpu", overwrite=True)
    assert load(run)


def test_a_folder_of_other_files_is_not_taken_for_a_run(shapes, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"holds config\.yaml but no run\.json"):
        train(shapes, tmp_path, config=tiny_config(), device="cpu")
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_losses_are_read_while_the_next_step_runs(shapes, tmp_path, monkeypatch):
    events = []
    for name in ("_launch", "_record"):

        def spy(self, *arguments, name=name, call=getattr(Trainer, name), **options):
            events.append(name)
            return call(self, *arguments, **options)

        monkeypatch.setattr(Trainer, name, spy)
    train(shapes, tmp_path, config=tiny_config(), max_steps=3, device="cpu")
    assert events == ["_launch", "_launch", "_record", "_launch", "_record", "_record"]


def truncate_an_image(folder):
    image = folder / "shapes_0002.png"
    image.write_bytes(image.read_bytes()[:200])
    return folder


@pytest.mark.parametrize(
    ("make", "sections", "message"),
    [
        (tiny_shapes, {"model": {"num_classes": 3}}, r"labels up to 2.*shapes_\d+.png has label 3.*Set it to 4"),
        (tiny_shapes, {"data": {"canvases": [(64, 64)]}}, r"shapes_\d+.png does not fit data.canvases"),
        (tiny_shapes, {"model": {"name": "keypointrcnn"}}, "Keypoints were asked for"),
        (lambda folder: tiny_shapes(folder, edit=drop_masks), {}, "needs a mask for every object"),
        (lambda folder: truncate_an_image(tiny_shapes(folder)), {}, "shapes_0002.png"),
    ],
)
def test_a_mistake_stops_the_run_before_it_writes(tmp_path, make, sections, message):
    with pytest.raises(InputError, match=message):
        train(make(tmp_path / "data"), tmp_path / "run", config=tiny_config(**sections), device="cpu")
    assert not (tmp_path / "run").exists()


def test_slots_grow_and_reading_options_are_saved(tmp_path, caplog):
    data = truncate_an_image(tiny_shapes(tmp_path / "data"))
    config, options = tiny_config(data={"object_slots": 1}), ReadOptions(skip_bad_images=True)
    train(data, tmp_path / "run", config=config, device="cpu", max_steps=1, options=options)
    saved = load_config(tmp_path / "run" / "config.yaml")
    assert (saved.data.object_slots, saved.data.skip_bad_images) == (8, True)
    assert "object_slots is 1" in caplog.text and "shapes_0002.png" in caplog.text
    assert "box_ap" in evaluate(tmp_path / "run", data, device="cpu")


def test_a_diverged_run_stops_with_a_reason(shapes, tmp_path):
    config = tiny_config(optimizer={"lr": 1e12}, train={"max_steps": None})
    with pytest.raises(InputError, match=r"diverged.*optimizer\.lr"):
        train(shapes, tmp_path, config=config, device="cpu")
    assert not (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize(("step", "advice"), [(TrainStep, "Lower train.batch_size"), (InferenceStep, "Inference on")])
def test_running_out_of_memory_is_explained(shapes, tmp_path, monkeypatch, step, advice):
    def exhaust(*_, **__):
        """torch_xla raises the compiler's message as a ValueError, without its status code."""
        raise ValueError(
            "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 18.25G of 15.75G hbm.\n\n"
            "Total hbm usage >= 18.50G:"
        )

    monkeypatch.setattr(step, "compute", exhaust)
    with pytest.raises(InputError, match=rf"{advice}.*15\.75G hbm\.\)$"):
        train(shapes, tmp_path, config=tiny_config(), device="cpu")


class Squares(torch.utils.data.Dataset):
    """A white square that is somewhere else each time an item is fetched."""

    def __init__(self, change=lambda image, target: (image, target)):
        self.change, self.generator = change, torch.Generator().manual_seed(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x, y = torch.randint(30, (2,), generator=self.generator).tolist()
        masks = torch.zeros(1, 64, 80, dtype=torch.bool)
        masks[0, y : y + 30, x : x + 30] = True
        target = {"boxes": torch.tensor([[x, y, x + 30.0, y + 30]]), "labels": torch.tensor([2]), "masks": masks}
        item = masks.expand(3, -1, -1).float(), target
        return self.change(*item) if index == 3 else item


def test_a_torch_dataset(tmp_path):
    as_pil = Squares(lambda image, target: (Image.fromarray(image[0].byte().numpy() * 255), target))
    bright = Squares(lambda image, target: (image * 255, target))
    with pytest.raises(InputError, match="--pixel-range 0 255 or --pixel-range 0 1"):
        train(bright, tmp_path, config=tiny_config(), device="cpu")
    metrics = train(Squares(), tmp_path, config=tiny_config(), val_data=as_pil, classes=["a", "b"], device="cpu")
    assert "mask_ap" in metrics and len(read_json(tmp_path / "split.json")["val"]) == 4
    assert load(tmp_path).class_names[2] == "b"


def test_a_run_on_a_dataset_resumes(tmp_path):
    config = tiny_config(train={"epochs": 2})
    assert not train(Squares(), tmp_path, config=config, device="cpu", max_hours=1e-9)["finished"]
    assert train(Squares(), tmp_path, config=config, device="cpu")["resumed_from_step"] == 1


def test_a_random_dataset_is_scored_on_the_images_that_its_labels_describe(tmp_path):
    data = from_datasets(Squares(), None, Needs(tiny_config().data), None, tmp_path)
    assert (len(data.train.records), len(data.val.records), data.train.classes) == (2, 2, ("1", "2"))
    for record in data.val.records:
        assert Image.open(record.path).getbbox() == record.annotations[0].box


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda image, t: (image, t | {"labels": torch.tensor([3])}), "label 3"),
        (lambda image, t: (image, t | {"labels": torch.tensor([0])}), "background"),
        (lambda image, t: (image, t | {"boxes": torch.tensor([[40.0, 40, 9, 9]])}), "xywh"),
        (lambda image, t: (image, t | {"masks": t["masks"][:, :32]}), "[1, 32, 80]"),
        (lambda image, t: ((image - 0.45) / 0.22, t), "Normalize"),
        (lambda image, t: (image, [t]), "not (image, target)"),
    ],
)
def test_a_bad_item_is_named_before_training(tmp_path, change, message):
    with pytest.raises(InputError, match=rf"data\[3\].*{re.escape(message)}"):
        train(Squares(change), tmp_path / "run", config=tiny_config(), classes=["a", "b"], device="cpu")
    assert not (tmp_path / "run").exists()


def test_a_compile_does_not_lower_the_logged_throughput(shapes, tmp_path, monkeypatch):
    waited, step = [], Audit.step

    def slow_at_first(self, **options):
        waited.append(0 if waited else 10_000)
        return replace(step(self, **options), compiles=int(waited[-1] > 0))

    monkeypatch.setattr(Audit, "step", slow_at_first)
    monkeypatch.setattr(monitors, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(waited)))
    train(shapes, tmp_path, config=tiny_config(train={"max_steps": 3}), device="cpu")
    rows = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert [row["images_per_second"] > 0.01 for row in rows if "loss" in row] == [True] * 3
