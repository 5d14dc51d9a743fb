"""A long run goes on through bad images and a failing store, and a crowded image slows only its own step."""

import itertools
import json
import shutil
import signal
import threading

import fsspec
import pytest
import tenacity
import torch

from tests.tiny_runs import saved_tensors, signal_at_step, tiny_config, tiny_shapes
from tpu_detection import Callback, InputError, ReadOptions, Thresholds, load, train
from tpu_detection.data.loading.batch_maker import BatchMaker
from tpu_detection.runs import run_lock
from tpu_detection.runs.checkpoint_store import saved_steps
from tpu_detection.runtime.device import open_device
from tpu_detection.storage import location as storage
from tpu_detection.training import artifacts, callbacks, loop, schedule
from tpu_detection.training.step import TrainStep

CONFIG = tiny_config("fasterrcnn", train={"epochs": 4, "max_steps": None, "eval_every": 2})
SKIP = ReadOptions(skip_bad_images=True)


def run(data, out, **arguments):
    return train(data, out, config=CONFIG, device="cpu", **arguments)


@pytest.fixture(scope="module")
def clean(shapes, tmp_path_factory):
    run(shapes, folder := tmp_path_factory.mktemp("clean"))
    return folder


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


def spoil_at_step(monkeypatch, *images):
    def spoil():
        for image in images:
            image.write_bytes(image.read_bytes()[:300])

    monkeypatch.setattr(schedule, "learning_rate", signal_at_step(1, spoil))


def test_a_run_saves_first_and_ends_as_a_clean_one_once_the_image_is_fixed(data, shapes, clean, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"shapes_0002.*--skip-bad-images"):
        spoil_at_step(patch, data / "shapes_0002.png")
        run(data, tmp_path / "run")
    shutil.copy(shapes / "shapes_0002.png", data)
    assert run(data, tmp_path / "run")["resumed_from_step"] > 0
    torch.testing.assert_close(saved_tensors(tmp_path / "run", 12), saved_tensors(clean, 12), rtol=0, atol=0)


def test_with_the_flag_it_goes_on_and_names_the_images(data, tmp_path, monkeypatch, caplog):
    spoil_at_step(monkeypatch, data / "shapes_0002.png", data / "shapes_0004.png")
    assert run(data, tmp_path / "run", options=SKIP)["steps"] == 12
    assert caplog.text.count("shapes_0002.png") == 1 and "not scored. " + str(data / "shapes_0004.png") in caplog.text


@pytest.mark.parametrize("how", ["skipped", "unlisted", "elsewhere"])
def test_a_run_resumes_after_an_image_was_removed(data, tmp_path, monkeypatch, caplog, how):
    monkeypatch.chdir(tmp_path)
    run(data, None, max_hours=1e-9)
    (data / "shapes_0002.png").unlink()
    if how == "unlisted":
        document = json.loads((data / "annotations.json").read_text())
        document["images"].pop(1)
        document["annotations"] = [each for each in document["annotations"] if each["image_id"] != 2]
        (data / "annotations.json").write_text(json.dumps(document))
    arguments = {"resume_from": "runs/data"} if how == "elsewhere" else {}
    metrics = run(data, "other" if arguments else None, options=None if how == "unlisted" else SKIP, **arguments)
    assert (metrics["resumed_from_step"], metrics["steps"]) == (1, 12)
    assert "goes on without them: ['shapes_0002.png']" in caplog.text


def test_a_run_resumes_after_a_skipped_image_was_fixed(data, shapes, tmp_path, caplog):
    (data / "shapes_0002.png").write_bytes(b"")
    run(data, tmp_path / "run", options=SKIP, max_hours=1e-9)
    shutil.copy(shapes / "shapes_0002.png", data)
    assert run(data, tmp_path / "run", options=SKIP)["resumed_from_step"] == 1
    assert "stay out of it: ['shapes_0002.png']" in caplog.text


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A store in memory, whose requests fail whenever `store.fails(path)` says so."""
    memory = fsspec.filesystem("memory")
    monkeypatch.setattr(memory, "fails", lambda path: False, raising=False)
    for name in ("ls", "cat_file", "pipe_file", "rm_file"):

        def request(self, path, *arguments, call=getattr(type(memory), name), **options):
            if memory.fails(path):
                raise ConnectionError("503 Service Unavailable")
            return call(self, path, *arguments, **options)

        monkeypatch.setattr(type(memory), name, request)
    monkeypatch.setattr(storage.RETRIES, "wait", tenacity.wait_none())
    monkeypatch.setattr(run_lock, "RENEW_SECONDS", 0.5)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield memory
    memory.store.clear()


@pytest.mark.parametrize("first", range(0, 20, 4))
def test_one_request_in_twenty_fails(store, shapes, clean, first):
    numbers, failed = itertools.count(first), []
    store.fails = lambda path: next(numbers) % 20 == 0 and not failed.append(path)
    run(shapes, "memory://bucket/run")
    assert len(failed) >= 2
    torch.testing.assert_close(load("memory://bucket/run").state_dict(), load(clean).state_dict(), rtol=0, atol=0)


def test_an_outage_loses_neither_the_run_nor_its_checkpoints(store, shapes, clean, tmp_path, caplog):
    store.fails = lambda path: path.endswith((".safetensors", "log.jsonl"))
    with pytest.raises(InputError, match="the same command sends it"):
        run(shapes, "memory://bucket/run")
    assert "The run goes on" in caplog.text and "will be sent again" in caplog.text
    store.fails = lambda path: False
    assert run(shapes, "memory://bucket/run")["resumed_from_step"] == 12
    torch.testing.assert_close(load("memory://bucket/run").state_dict(), load(clean).state_dict(), rtol=0, atol=0)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


@pytest.mark.parametrize("down", ["model.safetensors", "checkpoint.json"])
def test_thresholds_reach_their_checkpoint_after_an_outage(store, shapes, monkeypatch, down):
    def assess(*arguments, assess=artifacts.assess, **options):
        """The store is down when the checkpoint is saved, or else only when its thresholds are."""
        store.fails = lambda path: path.endswith(down)
        evaluation = assess(*arguments, **options)
        evaluation.thresholds = Thresholds(0.3)
        return evaluation

    class Repair(Callback):
        def on_evaluation(self, run, scores):
            store.fails = lambda path: False

    monkeypatch.setattr(artifacts, "assess", assess)
    store.fails = lambda path: path.endswith(".safetensors") and path.endswith(down)
    run(shapes, "memory://bucket/run", max_steps=1, callbacks=[Repair()])
    assert load("memory://bucket/run").trained_thresholds["overall"] == 0.3


def damage_the_outbox(cache):
    for file in cache.glob("cache/**/model.safetensors"):
        file.write_bytes(file.read_bytes()[:99])


@pytest.mark.parametrize("during_the_run", [False, True])
def test_a_damaged_outbox_costs_only_its_steps(store, shapes, tmp_path, caplog, during_the_run):
    class Damage(Callback):
        def on_checkpoint(self, run, folder):
            if during_the_run:
                damage_the_outbox(tmp_path)

    def short(**arguments):
        return run(shapes, "memory://bucket/run", max_steps=2, **arguments)

    short(max_hours=1e-9)
    store.fails = lambda path: path.endswith("00002/model.safetensors")
    with pytest.raises(InputError, match="same command"):
        short(callbacks=[Damage()])
    damage_the_outbox(tmp_path)
    store.fails = lambda path: False
    assert short()["resumed_from_step"] == 1 and "That checkpoint is dropped" in caplog.text


@pytest.mark.parametrize("what", ["the loader", "a callback", "the store"])
def test_sigterm_saves_while_something_hangs(store, shapes, monkeypatch, caplog, what):
    released, stepped, signalled = threading.Event(), threading.Event(), threading.Event()
    steps = itertools.count(1)

    def hang(where):
        if where == what and not released.is_set():
            stepped.wait()
            if not signalled.is_set():
                signalled.set()
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            released.wait()

    class Hanging(Callback):
        def on_step(self, run, result):
            hang("a callback")

    def make(self, job, make=BatchMaker.__call__):
        if job.step == 1:
            hang("the loader")
        return make(self, job)

    def load_step(self, batches, load=loop.Trainer._load):
        if next(steps) == 2:
            stepped.set()
        return load(self, batches)

    monkeypatch.setattr(BatchMaker, "__call__", make)
    monkeypatch.setattr(loop.Trainer, "_load", load_step)
    monkeypatch.setattr("tpu_detection.process.prefetch._ENDING_SECONDS", 0)
    owner, limit = {
        "the loader": (loop, "_LOADER_SECONDS"),
        "a callback": (callbacks, "_SECONDS_AFTER_A_SIGNAL"),
        "the store": (storage, "_HURRIED_SECONDS"),
    }[what]
    monkeypatch.setattr(owner, limit, 0.5)
    monkeypatch.setattr(storage, "_HURRIED_BYTES_A_SECOND", 2**40)
    store.fails = lambda path: "step-" in path and hang("the store")
    alarm = signal.getsignal(signal.SIGALRM)
    try:
        with pytest.raises(SystemExit, match="143"):
            run(shapes, "memory://bucket/run", max_steps=2, callbacks=[Hanging()])
    finally:
        released.set()
    assert f"no longer waiting for {what}" in caplog.text and signal.getsignal(signal.SIGALRM) == alarm
    assert run(shapes, "memory://bucket/run", max_steps=2)["resumed_from_step"] == (1 if what == "the loader" else 2)


def test_a_crowded_image_has_its_own_slots_and_nothing_is_unsaved_while_they_compile(tmp_path, monkeypatch):
    def crowd(document):
        boxes = ([x, y, 8, 8] for x in range(0, 80, 4) for y in range(0, 50, 5))
        document["annotations"] += [{"image_id": 2, "category_id": 1, "bbox": box} for box in boxes]

    seen, usual, device = [], signal.getsignal(signal.SIGTERM), open_device("cpu", None)

    def spy(self, images, targets, *rest, call=TrainStep.__call__, **options):
        saved = max(saved_steps(storage.Location.of(tmp_path / "run")), default=0)
        exits_at_once = signal.getsignal(signal.SIGTERM) == usual
        seen.append((targets.valid.shape[1], int(targets.valid.sum(1).max()), saved, exits_at_once))
        return call(self, images, targets, *rest, **options)

    monkeypatch.setattr(TrainStep, "__call__", spy)
    monkeypatch.setattr(type(device.front_end), "compiles", True)
    data = tiny_shapes(tmp_path / "data", edit=crowd)
    train(data, tmp_path / "run", config=tiny_config("fasterrcnn"), max_steps=3, device="cpu")
    slots, objects, saved, exits_at_once = zip(*seen, strict=True)
    assert sorted(slots) == [8, 8, 208] and max(objects) > 200
    compiling = {slots.index(each) for each in slots}
    assert all(saved[step] == step for step in compiling)
    assert {step for step, exits in enumerate(exits_at_once) if exits} == compiling
    chosen = train(data, overrides={"data.val_every": 3}, device="cpu", dry_run=True)["config"]
    assert chosen["model"]["options"]["rpn_post_nms_top_n_train"] == 300
