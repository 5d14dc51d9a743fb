"""The manual's samples run, and its links lead somewhere."""

import os
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from PIL import Image

import tpu_detection
from tests.detectors import drawn, tiny_model
from tests.detrs import stock_detr, stock_processor
from tests.families import retinanet
from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection import cli
from tpu_detection.config import parse_config
from tpu_detection.models.common.reclass import with_class
from tpu_detection.training.planning import derive
from tpu_detection.training.planning.collect import collect
from tpu_detection.training.planning.request import Request

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
    ]


@pytest.mark.parametrize("block", samples("sh"))
def test_commands_have_real_flags_and_scripts(block):
    # [--flag] marks a flag as optional.
    for line in re.sub(r"\[(--.*?)\]", r"\1", block.replace("\\\n", "")).splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "tpu-detection":
            cli._parser().parse_args(words)
        assert not program.startswith("scripts/") or os.access(ROOT / program, os.X_OK)


@pytest.mark.parametrize("block", samples("yaml"))
def test_configs_are_valid(block):
    assert parse_config(yaml.safe_load(block), "the manual").model


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds the folders that the samples name."""
    for package in ("torch_xla", "onnxscript", "ai_edge_litert"):
        pytest.importorskip(package)
    folder = tmp_path_factory.mktemp("manual")
    data, run = tiny_shapes(folder / "path/to/labels"), folder / "runs/mine"
    tpu_detection.train(data, run, config=tiny_config(data={"canvases": [(64, 96)]}), device="cpu")
    for format, name in [("torchvision", "torchvision"), ("onnx", "onnx"), ("litert", "int8")]:
        flags = ["--checkpoint", run, "--format", format, "--out", folder / "exports" / name, "--data", data]
        assert cli.main(["export", *map(str, flags)]) == 0
    return folder


def are_losses(losses, device="cpu"):
    return len(losses) == 5 and all(each.device.type == device and each.cpu() > 0 for each in losses.values())


def doubles_the_box_loss(cls, images, targets):
    plain = retinanet()
    own, expected = with_class(plain, cls)(images, targets), plain(images, targets)
    return own == expected | {"bbox_regression": 2 * expected["bbox_regression"]}


# A piece of each sample, and what must hold once it has run.
OUTCOMES = {
    "# was: torchvision": lambda ran: are_losses(ran.losses, ran.device.type),
    "tpu_detection.audit()": lambda ran: ran.printed == "step 1: 0 compiles, 0 executions\n",
    "InferenceSession": lambda ran: ran.masks.shape == (1, 4, 28, 28) and ran.confident.shape[1:] == (4,),
    "exported.load()": lambda ran: type(ran.detector).__module__.startswith("torchvision") and len(ran.found["masks"]),
    "from runner import": lambda ran: (
        len(ran.printed.splitlines()) == len(ran.Detector().detect(ran.photo, 0.5))
        and ran.Detector().detect(ran.photo, 0)
    ),
    "model.pad(": lambda ran: are_losses(ran.losses) and ran.found.boxes.shape == (4, 6, 4),
    'load("runs/mine")': lambda ran: ran.names and set(ran.names) <= {"circle", "square", "triangle"},
    "runs/own": lambda ran: "box_ap" in ran.metrics and ran.found.boxes.shape[1:] == (4,),
    "found.draw()": lambda ran: ran.picture.size == (96, 64) and ran.printed.count("shapes_") == 9,
    "Predictor(": lambda ran: len(ran.counts) == 9,
    "LogToMlflow": lambda ran: (
        {"loss_mask", "mask_ap"} <= ran.mlflow.get_run(ran.tracked.info.run_id).data.metrics.keys()
    ),
    "to_host": lambda ran: len(ran.metric.groundtruth_labels) == 4 and ran.metric.compute()["map"] >= 0,
    "WeightedRetinaNet": lambda ran: doubles_the_box_loss(ran.WeightedRetinaNet, ran.images, ran.targets),
    "from_transformers": lambda ran: (
        sum(ran.losses.values()) > 0 and tpu_detection.load("exports/plain").class_names[1:] == ["cat", "dog"]
    ),
    "runs/pets": lambda ran: "mask_ap" in ran.metrics and (ran.home / "runs/pets/report.html").is_file(),
}


@pytest.mark.parametrize("block", samples("python"))
def test_python_samples_do_what_the_manual_says(block, home, xla, monkeypatch, capsys):
    monkeypatch.chdir(home)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    # Small stand-ins for what would be downloaded or take long.
    monkeypatch.setattr(tpu_detection, "maskrcnn_resnet50_fpn", lambda **_: tiny_model(), raising=False)
    monkeypatch.setattr(
        derive,
        "choose_config",
        lambda data, device, *_, choose=derive.choose_config: choose(
            data, device, collect(Request.of(tiny_config(derive._DETECTORS[data.task]), {}))
        ),
    )
    images, targets = drawn([(64, 96)] * 4, [1] * 4)
    model = tiny_model()
    names = {
        "tpu_detection": tpu_detection,
        "torch": torch,
        "device": torch.device("cpu"),
        "model": model,
        "stock_model": tpu_detection.to_torchvision(model),
        "optimizer": torch.optim.SGD(model.parameters()),
        "images": images,
        "targets": targets,
        "image": images[0],
        "photo": Image.open(home / "path/to/labels/shapes_0001.png"),
        "height": 64,
        "width": 96,
        "dataset": list(zip(images, targets, strict=True)),
        "other_dataset": list(zip(images, targets, strict=True)),
        "loader": [(images, targets)],
        "train_one_step": model,
        "metric": pytest.importorskip("torchmetrics.detection").MeanAveragePrecision(),
    }
    if "# was: torchvision" in block:
        names["device"] = xla
    if "stock_detr" in block:
        names |= {"stock_detr": stock_detr("detr"), "processor": stock_processor("detr")}
    exec(block, names)
    (outcome,) = (check for marker, check in OUTCOMES.items() if marker in block)
    assert outcome(SimpleNamespace(**names, printed=capsys.readouterr().out, home=home))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
