import errno
import itertools
import json
import os
import random
import shutil
import signal
import sys
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

from tests.tiny_runs import (
    add_keypoints,
    in_new_process,
    logged_losses,
    output_of,
    saved_tensors,
    signal_at_step,
    tiny_config,
    tiny_shapes,
)
from tpu_detection import InputError, evaluate, load, train
from tpu_detection.cli import main
from tpu_detection.runs import run_lock
from tpu_detection.runs.checkpoint_store import best_step, checkpoint_at, prune, saved_steps
from tpu_detection.storage.location import Location
from tpu_detection.training import schedule

CONFIG = tiny_config(
    train={"batch_size": 4, "micro_batches": 2, "epochs": 2, "max_steps": 4},
    optimizer={"ema": 0.9},
    augment={"scale_jitter": (0.5, 1.5)},
    checkpoint={"keep": 2},
)
AT_ONCE = 1e-9


@pytest.fixture(scope="module")
def whole(shapes, tmp_path_factory):
    """The run that never stopped."""
    folder = tmp_path_factory.mktemp("whole")
    train(shapes, folder, config=CONFIG, device="cpu")
    return folder


@pytest.fixture(scope="module")
def stopped_once(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    metrics = train(shapes, folder, config=CONFIG, device="cpu", max_hours=AT_ONCE)
    assert (metrics["finished"], metrics["steps"]) == (False, 1) and not (folder / "metrics.json").exists()
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "run")


def assert_same_end(run, whole):
    torch.testing.assert_close(saved_tensors(run, 4), saved_tensors(whole, 4), rtol=0, atol=0)
    assert logged_losses(run) == logged_losses(whole)
    assert (run / "results.json").read_text() == (whole / "results.json").read_text()


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def die_again_and_again(data, out):
    """Forks, to import torch only once. Each life is killed at a later change to the folder than the one before."""
    from torch import _dynamo  # noqa: F401

    def life(changes_left):
        def deadly(call):
            def changed(*arguments):
                if next(changes_left) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*arguments)

            return changed

        os.fsync, Location.remove = deadly(os.fsync), deadly(Location.remove)
        train(data, out, config=CONFIG.updated(checkpoint={"every_minutes": AT_ONCE}), device="cpu")

    for lives, changes in enumerate([10, 3, 5, 8, 10, 11, 12, 15, 19, 21, 24, 1000]):
        if (child := os.fork()) == 0:
            life(itertools.count(changes, -1))
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            print("killed", lives, "times")
            sys.exit(status)


def test_a_run_killed_while_it_saves_ends_as_one_that_never_stopped(shapes, whole, tmp_path):
    printed = output_of(in_new_process(die_again_and_again, shapes, tmp_path))
    assert int(printed.split("killed")[-1].split()[0]) >= 7 and "damaged" not in printed
    assert_same_end(tmp_path, whole)
    assert not list(tmp_path.rglob("*.partial"))


def be_preempted(data, out, config):
    os.setsid()
    schedule.learning_rate = signal_at_step(3, lambda: os.killpg(0, signal.SIGTERM))
    sys.exit(main(["train", "--data", data, "--out", out, "--config", config, "--device", "cpu"]))


def test_sigterm_to_the_process_group_saves_and_the_data_may_move(shapes, whole, tmp_path):
    process = in_new_process(be_preempted, shapes, tmp_path / "run", whole / "config.yaml")
    assert "Stopped at step 3, and saved" in output_of(process, 143)
    moved = shutil.copytree(shapes, tmp_path / "moved")
    assert train(moved, tmp_path / "run", config=CONFIG, device="cpu")["resumed_from_step"] == 3
    assert_same_end(tmp_path / "run", whole)


def test_ctrl_c_saves_and_the_same_command_finds_its_default_folder(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    monkeypatch.setattr(schedule, "learning_rate", signal_at_step(1, lambda: signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        train(shapes, config=tiny_config(), device="cpu")
    assert train(shapes, config=tiny_config(), device="cpu")["resumed_from_step"] == 1
    assert len(list(Path("runs").iterdir())) == 1
    assert [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_a_finished_run_is_left_alone(shapes, whole):
    before = contents(whole)
    assert train(shapes, whole, config=CONFIG, device="cpu") == json.loads((whole / "metrics.json").read_text())
    assert contents(whole) == before


@pytest.mark.parametrize("name", ["model.safetensors", "training.safetensors", "progress.json", "checkpoint.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(shapes, whole, tmp_path, caplog, name):
    run = shutil.copytree(whole, tmp_path / "run")
    damaged = run / "checkpoints" / "step-00000004" / name
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    assert load(run)
    assert train(shapes, run, config=CONFIG, device="cpu")["resumed_from_step"] == 2
    assert f"{damaged} is" in caplog.text and "Falling back to" in caplog.text
    assert_same_end(run, whole)


def test_a_run_without_a_sound_checkpoint_is_not_started_over(shapes, stopped):
    (stopped / "checkpoints" / "step-00000001" / "training.safetensors").unlink()
    with pytest.raises(InputError, match=r"training\.safetensors is missing\. No sound checkpoint"):
        train(shapes, stopped, config=CONFIG, device="cpu")


def test_a_lone_file_of_weights_is_told_to_bring_its_folder(whole, tmp_path):
    file = shutil.copy(whole / "checkpoints" / "step-00000004" / "model.safetensors", tmp_path)
    with pytest.raises(InputError, match=r"only a file of weights.*run or export folder"):
        load(file)


def test_a_full_disk_loses_no_checkpoint(shapes, whole, stopped, monkeypatch):
    writes = itertools.count()

    def fills_up(_):
        if next(writes):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(os, "fsync", fills_up)
        train(shapes, stopped, config=CONFIG.updated(checkpoint={"keep": 1}), device="cpu")
    assert [path.name for path in (stopped / "checkpoints").iterdir()] == ["step-00000001"]
    train(shapes, stopped, config=CONFIG, device="cpu")
    assert_same_end(stopped, whole)


def test_other_settings_other_data_and_a_second_process_are_refused(shapes, stopped, tmp_path):
    before = contents(stopped)
    with pytest.raises(InputError, match=r"optimizer\.lr was 0\.01, and is now 0\.5"):
        train(shapes, stopped, config=CONFIG.updated(optimizer={"lr": 0.5}), device="cpu")
    with pytest.raises(InputError, match=r"--overwrite\. To use less memory, keep the batch"):
        train(shapes, stopped, config=CONFIG.updated(train={"batch_size": 2}), device="cpu")
    with pytest.raises(InputError, match=r"--overwrite\.$"):
        train(shapes, stopped, config=CONFIG.updated(train={"batch_size": 2}, model={"channels": 16}), device="cpu")
    with pytest.raises(InputError, match="other images, labels or splits"):
        train(tiny_shapes(tmp_path / "other", seed=1), stopped, config=CONFIG, device="cpu")
    lock = run_lock.RunLock(Location.of(stopped))
    lock.acquire()
    for overwrite in (False, True):
        with pytest.raises(InputError, match="Another process is still running"):
            train(shapes, stopped, config=CONFIG, device="cpu", overwrite=overwrite)
    lock.release()
    assert contents(stopped) == before


def move_an_outline(document):
    document["annotations"][0]["segmentation"][0][0] += 1


def move_a_keypoint(document):
    add_keypoints(document)
    document["annotations"][0]["keypoints"][0] += 1


@pytest.mark.parametrize(
    ("name", "before", "after"), [("maskrcnn", None, move_an_outline), ("keypointrcnn", add_keypoints, move_a_keypoint)]
)
def test_a_changed_mask_or_keypoint_is_other_data(tmp_path, name, before, after):
    train(tiny_shapes(tmp_path / "data", edit=before), tmp_path / "run", config=tiny_config(name), device="cpu")
    with pytest.raises(InputError, match="other images, labels or splits"):
        train(tiny_shapes(tmp_path / "data", edit=after), tmp_path / "run", config=tiny_config(name), device="cpu")


class Noise(torch.utils.data.Dataset):
    def __init__(self, draw, label=1):
        self.draw, self.label = draw, label

    def __len__(self):
        return 4

    def __getitem__(self, index):
        target = {"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([self.label if index == 2 else 1])}
        return torch.full((3, 64, 96), self.draw()), target


def test_a_changed_dataset_is_other_data_but_its_random_transforms_are_not(tmp_path, caplog):
    def run(dataset):
        return train(dataset, tmp_path, config=tiny_config("fasterrcnn"), classes=["a", "b"], device="cpu")

    def draw():
        return (random.random() + np.random.rand() + torch.rand(1).item()) / 3

    first = run(Noise(draw))
    assert run(Noise(draw)) == first and "goes unnoticed" not in caplog.text
    for changed in (Noise(lambda: draw() / 2), Noise(draw, label=2)):
        with pytest.raises(InputError, match="other images, labels or splits"):
            run(changed)
    assert run(Noise(np.random.default_rng().random)) == first and "goes unnoticed" in caplog.text


@pytest.mark.parametrize("change", [{"train": {"patience_of_a_saint": 3}}, {"optimizer": {"name": "lion"}}])
def test_a_newer_releases_checkpoint_is_neither_passed_over_nor_pruned(shapes, whole, tmp_path, change):
    run = shutil.copytree(whole, tmp_path / "run")
    file = run / "checkpoints" / "step-00000004" / "checkpoint.json"
    manifest = json.loads(file.read_text())
    for section, values in change.items():
        manifest["config"][section] |= values
    file.write_text(json.dumps(manifest))
    for use in (lambda: load(run), lambda: train(shapes, run, config=CONFIG, device="cpu")):
        with pytest.raises(InputError, match=r"step-00000004.*from a newer release.*(saint|lion)"):
            use()
    shutil.copytree(whole / "checkpoints" / "step-00000004", run / "checkpoints" / "step-00000009")
    prune(Location.of(run), 9, 1, [])
    assert saved_steps(Location.of(run)) == [4, 9]


def test_a_loaded_model_keeps_its_canvases(shapes, tmp_path):
    train(shapes, tmp_path, config=tiny_config(data={"canvases": [(128, 160)]}), device="cpu")
    model = load(tmp_path)
    assert model.pad([torch.zeros(3, 64, 96)])[0].pixels.shape[2:] == (128, 160)
    for name, source in (("model", model), ("folder", tmp_path)):
        evaluate(source, shapes, split="all", device="cpu", save_results=tmp_path / f"{name}.json")
    assert (tmp_path / "model.json").read_text() == (tmp_path / "folder.json").read_text()
    model.transform.min_size, model.transform.max_size = (192,), 192
    assert model.pad([torch.zeros(3, 64, 64)])[0].pixels.shape[2:] == (192, 192)


def test_resume_from_reads_one_folder_and_writes_another(shapes, whole, stopped, tmp_path, caplog):
    before = contents(stopped)
    # Without a config it takes the checkpoint's. The second time, its own checkpoint comes first.
    train(shapes, tmp_path / "next", device="cpu", resume_from=stopped, max_hours=AT_ONCE)
    assert train(shapes, tmp_path / "next", device="cpu", resume_from=stopped)["resumed_from_step"] == 2
    assert_same_end(tmp_path / "next", whole)
    assert contents(stopped) == before

    train(shapes, tmp_path / "shorter", config=CONFIG, device="cpu", resume_from=stopped, max_steps=2)
    assert "train.max_steps was 4, and is now 2" in caplog.text
    with pytest.raises(InputError, match=r"optimizer\.name was sgd"):
        train(shapes, tmp_path / "adam", config=CONFIG.updated(optimizer={"name": "adamw"}), resume_from=stopped)
    with pytest.raises(InputError, match="is at step 4, but this run ends at step 2"):
        train(shapes, tmp_path / "past", config=CONFIG, device="cpu", resume_from=whole, max_steps=2)


def test_pruning_keeps_the_last_few_and_the_best(tmp_path):
    run = Location.of(tmp_path)
    for step in (1, 2, 3, 5, 6):
        (checkpoint_at(run, step) / "checkpoint.json").write(b"")
    (checkpoint_at(run, 4) / "model.safetensors").write(b"")
    (run / "checkpoints" / "notes.txt").write(b"")
    history = [{"step": step, "mask_ap": ap, "box_ap": step} for step, ap in [(1, 10), (2, 30), (5, 20)]]
    prune(run, 6, 2, [best_step(history, "mask")])
    assert saved_steps(run) == [2, 5, 6] and len((run / "checkpoints").names()) == 4


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A store in memory that, like a real one, cannot rename or append."""
    store, name = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}[1]"

    def only_whole_files(self, path, mode="rb", *arguments, call=type(store)._open, **options):
        assert "a" not in mode and "+" not in mode
        return call(self, path, mode, *arguments, **options)

    monkeypatch.setattr(type(store), "_open", only_whole_files)
    monkeypatch.setattr(type(store), "mv", None)
    monkeypatch.setattr(type(store), "makedirs", None)  # It needs rights to the bucket on GCS, and creates one on S3.
    monkeypatch.setattr(run_lock, "RENEW_SECONDS", 0.05)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield Location.of(f"memory:/{name}")
    Location.of(f"memory:/{name}").remove()


def test_data_and_run_in_an_object_store(shapes, whole, bucket, tmp_path):
    for path in shapes.iterdir():
        (bucket / "data" / path.name).write(path.read_bytes())
    data, out = f"{bucket}/data/annotations.json", f"{bucket}/run/"
    flags = ["--data", data, "--out", out, "--config", str(whole / "config.yaml"), "--device", "cpu"]
    assert main(["train", *flags, "--max-hours", str(AT_ONCE)]) == main(["train", *flags]) == 0

    store, root = (bucket / "run").in_store()
    for key in store.find(root):
        Location.of(f"{tmp_path}/copy{key[len(root) :]}").write(store.cat_file(key))
    assert_same_end(tmp_path / "copy", whole)
    assert {*os.listdir(tmp_path / "copy")} == {*os.listdir(whole)} - {".lock"}
    assert len(os.listdir(tmp_path / "copy" / "tensorboard")) == 1
    assert evaluate(out, f"{bucket}/data", device="cpu") == evaluate(whole, shapes, device="cpu")


def test_a_lease_blocks_another_machine_only_while_its_holder_lives(bucket, tmp_path, monkeypatch):
    def on_machine(name):
        monkeypatch.setattr("tempfile.gettempdir", lambda: str(tmp_path / name))
        return run_lock.RunLock(bucket)

    first = on_machine("a")
    first.acquire()
    second = on_machine("b")
    with pytest.raises(InputError, match=rf"The process {os.getpid()} on .* is still running"):
        second.acquire()
    second.release()
    first._lease._ended.set()  # Its renewals stop, and its lease stays, as after a kill.
    second.acquire()
    with pytest.raises(InputError, match="is still running"):
        first.confirm()
    first.release()
    second.confirm()
    second.release()
    assert bucket.names() == []
