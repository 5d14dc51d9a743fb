import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image

from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection.cli import main
from tpu_detection.commands import demo
from tpu_detection.config import load_config
from tpu_detection.training import api

SCRIPTS = Path(__file__).parents[1] / "scripts"


def cli(*arguments):
    return main([str(each) for each in arguments])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """data/, tiny.yaml, and the run/ that they gave."""
    home = tmp_path_factory.mktemp("cli")
    (home / "tiny.yaml").write_text(tiny_config().to_yaml())
    data = tiny_shapes(home / "data")
    assert cli("train", "--config", home / "tiny.yaml", "--data", data, "--out", home / "run", "--device", "cpu") == 0
    return home


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "tpu_detection", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-steps" in result.stdout and "torch" not in result.stderr


def test_evaluate_prints_only_json_and_its_results_file_scores_the_same(home, tmp_path, capsys):
    shared = ["--data", home / "data", "--split", "all", "--json"]
    found = tmp_path / "found.json"
    assert cli("evaluate", "--checkpoint", home / "run", "--save-results", found, "--device", "cpu", *shared) == 0
    direct = json.loads(capsys.readouterr().out)
    assert cli("evaluate", "--results", found, *shared) == 0
    saved, metrics = json.loads(capsys.readouterr().out), [key for key in direct if key.startswith(("box_", "mask_"))]
    assert [saved[key] for key in metrics] == pytest.approx([direct[key] for key in metrics])
    assert saved.keys() == direct.keys() and list(saved["classes"]) == ["circle", "square", "triangle"]
    assert {"box_ap", "box_ap50", "mask_ap", "mask_ap50"} < direct.keys()


def test_train_with_no_config_prints_and_saves_its_choices(tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), tmp_path / "stand-in")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: tmp_path / "stand-in")
    monkeypatch.chdir(tmp_path)
    Path("runs/toys").mkdir(parents=True)
    assert cli("train", "--data", tiny_shapes(tmp_path / "toys", 3), "--max-steps", 1, "--device", "cpu") == 0
    config = load_config("runs/toys-2/config.yaml")
    assert (config.model.task, config.model.num_classes, config.data.object_slots) == ("mask", 4, 8)
    printed = capsys.readouterr().err
    assert all(word in printed for word in ("timm/resnet18", "triangle", "8 object slots", "Batch", "Schedule"))


def test_the_demo_replaces_only_a_demo(home, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_IMAGES", 5)
    for _ in range(2):
        assert cli("demo", "--out", tmp_path, "--max-steps", 1, "--device", "cpu") == 0
    assert (tmp_path / "metrics.json").exists() and list(tmp_path.glob("pictures/*.png"))
    assert cli("demo", "--out", home / "run", "--device", "cpu") == 1
    assert "not from a demo" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --data absent --device cpu", "absent"),
        ("train --data data --config absent.yaml", "Cannot read the config absent.yaml"),
        ("train --data data --out tiny.yaml", "is a file"),
        ("train --data data --out nostore://bucket/run", "Check the part before ://"),
        ("train --data data --max-hours 0", "--max-hours is 0"),
        ("train --data data --config tiny.yaml --resume-from absent", "absent does not exist"),
        ("train --data data --config tiny.yaml --seed -1 --device cpu", "train.seed"),
        ("evaluate --checkpoint data --data data", "holds no checkpoint"),
        ("evaluate --checkpoint run --data data --split val", "no split 'val'"),
        ("demo --out tiny.yaml/inside --device cpu", "Not a directory"),
    ],
)
def test_a_mistake_is_one_message(home, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(home)
    assert cli(*arguments.split()) == 1
    printed = capsys.readouterr()
    error = re.sub(r"^Loaded step .*\n", "", printed.err)
    assert printed.out == "" and error.startswith("error: ") and message in error


def test_ctrl_c_leaves_no_traceback(monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "train", interrupt)
    assert cli("train", "--data", "anything") == 130
    assert capsys.readouterr().err.strip() == "Interrupted."


def run_script(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--device", "cpu"])
    runpy.run_path(str(SCRIPTS / name))


def test_the_fine_tuning_script(home, tmp_path, monkeypatch, capsys):
    ids = np.zeros((64, 96), np.uint8)
    ids[5:40, 5:30], ids[20:60, 50:80] = 1, 2
    for folder, suffix, pixels in [("PNGImages", "", ids * 100), ("PedMasks", "_mask", ids)]:
        (tmp_path / folder).mkdir()
        for shift, name in enumerate("abc"):
            Image.fromarray(np.roll(pixels, 8 * shift, 1)).save(tmp_path / folder / f"{name}{suffix}.png")
    run_script(monkeypatch, "finetune.py", tmp_path, tmp_path / "run", "--config", home / "tiny.yaml")
    assert "pedestrian" in capsys.readouterr().out


def test_the_coco_evaluation_script(home, monkeypatch, capsys):
    run_script(monkeypatch, "evaluate_coco.py", home / "data", "--checkpoint", home / "run")
    assert "mask_ap50" in capsys.readouterr().out
