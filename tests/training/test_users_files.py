"""A run replaces only what runs wrote, and passes on none of this machine's paths."""

import shutil

import pytest
import safetensors.torch
import torchvision

from tests.tiny_runs import tiny_config
from tpu_detection import Callback, InputError, evaluate, load_config, train
from tpu_detection.cli import main
from tpu_detection.runs import run_lock
from tpu_detection.storage.location import Location

CONFIG = tiny_config("fasterrcnn", train={"max_steps": 1})


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), folder / "backbone.safetensors")
    config = CONFIG.updated(model={"weights_backbone": str(folder / "backbone.safetensors")})
    train(shapes, folder / "run", config=config, device="cpu")
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"mine": 1}')
    return path


@pytest.mark.parametrize("name", ["config.yaml", "checkpoints/epoch_3.pth", "results.json", "run.json"])
def test_overwrite_refuses_a_folder_that_is_no_run(shapes, tmp_path, name):
    theirs = put(tmp_path / name)
    with pytest.raises(InputError, match="never overwritten"):
        train(shapes, tmp_path, config=CONFIG, device="cpu", overwrite=True)
    assert theirs.read_text() == '{"mine": 1}' and not (tmp_path / ".lock").exists()


def test_overwrite_keeps_what_the_user_added_to_a_run(shapes, run):
    names = ["checkpoints/mine.pth", "checkpoints/step-00000001/notes.txt", "tensorboard/events.out.tfevents.1.host"]
    theirs = [put(run / name) for name in names]
    edited = (run / "config.yaml").read_text() + "# Mine\n"
    (run / "config.yaml").write_text(edited)
    train(shapes, run, config=run / "config.yaml", device="cpu", overwrite=True)
    assert (run / "config.yaml").read_text() == edited
    train(shapes, run, config=run / "config.yaml", device="cpu", overwrite=True, seed=5)
    assert (run / "config-edited-1.yaml").read_text() == edited and load_config(run / "config.yaml").train.seed == 5
    assert all(each.exists() for each in theirs) and len(list((run / "tensorboard").iterdir())) == 2
    put(run / "results.json")
    with pytest.raises(InputError, match=r"results\.json exists"):
        train(shapes, run, config=CONFIG, device="cpu", overwrite=True)


@pytest.mark.parametrize("argument", ["weights", "resume_from"])
def test_overwrite_does_not_remove_the_checkpoint_that_it_starts_from(shapes, run, argument):
    with pytest.raises(InputError, match="which this run starts from"):
        train(shapes, run, device="cpu", overwrite=True, **{argument: run / "best"})


def test_a_run_whose_folder_is_removed_stops_writing(shapes, tmp_path):
    class Remove(Callback):
        def on_start(self, _):
            shutil.rmtree(tmp_path / "run")

    with pytest.raises(InputError, match="was removed"):
        train(shapes, tmp_path / "run", config=CONFIG, device="cpu", callbacks=[Remove()])
    assert not list(tmp_path.iterdir())


def test_a_lease_that_was_removed_is_lost(monkeypatch):
    monkeypatch.setattr(run_lock, "RENEW_SECONDS", 0.5)
    lock = run_lock.RunLock(folder := Location.of("memory://removed/run"))
    lock.acquire()
    folder.remove()
    with pytest.raises(InputError, match="was removed"):
        lock.confirm()
    lock.release()


def test_saved_results_replace_only_results(shapes, run, tmp_path, capsys):
    labels, link = shapes / "annotations.json", tmp_path / "link.json"
    link.symlink_to(labels)
    for path in (labels, link, shapes / "shapes_0001.png", run / "split.json", run / "results.json"):
        with pytest.raises(InputError, match="never overwritten"):
            evaluate(run, shapes, device="cpu", save_results=path)
    earlier = shutil.copy(run / "results.json", tmp_path / "earlier.json")
    assert evaluate(run, shapes, device="cpu", save_results=earlier)
    config = str(run / "config.yaml")
    assert main(["compile", "--config", config, "--save-hlo", config]) == 1
    assert "never overwritten" in capsys.readouterr().err


def test_what_is_passed_on_has_no_paths_and_still_resumes(shapes, finished, tmp_path):
    second = tmp_path / "second"
    train(shapes, second, weights=finished, max_steps=2, max_hours=1e-9, device="cpu")
    alone = shutil.copytree(second / "checkpoints" / "step-00000001", tmp_path / "alone")
    for name, source in (("third", second), ("fourth", alone)):
        assert train(shapes, tmp_path / name, resume_from=source, device="cpu")["resumed_from_step"] == 1
    for name in ("second", "third"):
        assert load_config(tmp_path / name / "config.yaml").model.weights == str(finished)
    for folder in (finished, tmp_path / "third"):
        for file in (folder / "report.html", *folder.glob("checkpoints/*/*")):
            assert bytes(tmp_path.parent) not in file.read_bytes(), file


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"weights": "/home/ann/BEST"}, ".../BEST"),
        ({"weights": "C:\\Users\\ann\\w.pth"}, ".../w.pth"),
        ({"weights": "file:///home/ann/run/"}, ".../run"),
        ({"weights": "runs/one"}, "runs/one"),
        ({"backbone": "hf:///home/ann/vit"}, "hf://.../vit"),
    ],
)
def test_a_shared_path_keeps_its_last_name(settings, expected):
    shared = tiny_config(model=settings | {"stages": None}).shareable().updated()
    assert getattr(shared.model, *settings) == expected
