"""The manual's samples run, and its links lead somewhere."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from PIL import Image
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor

import tpu_detection
from tests.detectors import drawn, tiny_model
from tests.detrs import stock_detr, stock_processor
from tests.families import retinanet
from tpu_detection import cli
from tpu_detection.config import parse_config
from tpu_detection.models.common.reclass import with_class

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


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


def run(command):
    """Run a line of the manual, and return what it printed."""
    program, *words = shlex.split(command)
    if program == "python":
        return subprocess.check_output([sys.executable, *words], text=True)
    with redirect_stdout(io.StringIO()) as printed:
        assert cli.main(words) == 0
    return printed.getvalue()


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """Follow the tutorial as it is written. The other pages' samples use the folders that it leaves."""
    home, outputs = tmp_path_factory.mktemp("manual"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        for language, block in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(encoding="utf-8"), re.S):
            if language == "python":
                exec(block, {})
            else:
                outputs += map(run, block.splitlines())
    return SimpleNamespace(home=home, outputs=outputs)


def test_the_tutorial_gives_the_results_that_it_promises(tutorial):
    home, (checked, _, plan, scores, retrained, compared, _, _, exports_scores, line) = tutorial.home, tutorial.outputs
    assert "Ready to train." in checked and any((home / "preview").glob("*.jpg"))
    assert "triangle" in (home / "runs/mine/report.html").read_text(encoding="utf-8")
    ap50 = {task: float(value) for task, value in re.findall(r"^(box|mask) +\S+ +(\S+)", scores, re.M)}
    assert ap50["box"] > 80 and ap50["mask"] > 80 and exports_scores == scores and "stored thresholds" in scores
    assert "on 4 tpu chips" in plan and "lower bound" in plan and "GiB by XLA's CPU compiler" in plan
    assert "its parent, mine" in retrained and "95% interval" in compared
    assert all((home / name).is_file() for name in ("scores.html", "comparison.html", "runs/mine/label_errors.csv"))
    images = json.loads((home / "predictions/predictions.json").read_text())["images"]
    assert len(images) == 4
    assert all(each["detections"] and (home / "predictions" / each["picture"]).is_file() for each in images)
    (photo,) = (each for each in images if each["path"].endswith("shapes_0001.png"))
    assert [each["class"] for each in json.loads(line)["detections"]] == [each["class"] for each in photo["detections"]]


def export_if_used(block):
    """Run the command of export.md that writes the folder which a sample reads."""
    commands = re.findall(r"^(tpu-detection export .*--out (\S+).*)", (ROOT / "docs/export.md").read_text(), re.M)
    for command, folder in commands:
        if folder in block and not Path(folder).exists():
            run(command)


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
    "InferenceSession": lambda ran: ran.masks.shape == (1, 10, 28, 28) and ran.confident.shape[1:] == (4,),
    "exported.load()": lambda ran: type(ran.detector).__module__.startswith("torchvision") and len(ran.found["masks"]),
    "from runner import": lambda ran: len(ran.printed.splitlines()) == len(ran.Detector().detect(ran.photo, 0.5)) > 0,
    "from detect import": lambda ran: len(ran.printed.splitlines()) == len(ran.found["masks"]) > 0,
    "check_data(": lambda ran: ran.report["ok"] and ran.written["verification"]["matched"] > 0,
    "model.pad(": lambda ran: are_losses(ran.losses) and ran.found.boxes.shape == (4, 6, 4),
    'load("runs/mine")': lambda ran: ran.names and set(ran.names) <= {"circle", "square", "triangle"},
    "runs/own": lambda ran: "box_ap" in ran.metrics and ran.found.boxes.shape[1:] == (4,),
    "found.draw()": lambda ran: (
        ran.picture.size == (128, 128)
        and ran.printed.count("shapes_") == len(ran.counts) == 4
        and all(ran.counts)
        and len(ran.sure) == sum(ran.found.scores > 0.8)
    ),
    "target_precision": lambda ran: (
        ran.result.overall["precision"] >= 0.9
        and ran.predictor.thresholds == ran.result.thresholds
        and "<h2>Training" in (ran.home / "validation.html").read_text(encoding="utf-8")
    ),
    "LogToMlflow": lambda ran: (
        {"loss_mask", "mask_ap"} <= ran.mlflow.get_run(ran.tracked.info.run_id).data.metrics.keys()
    ),
    "Cutout": lambda ran: "Cutout-" in (ran.home / "runs/cutout/config.yaml").read_text(),
    "to_host": lambda ran: ran.metric.compute()["map_50"] > 0.5,
    "WeightedRetinaNet": lambda ran: doubles_the_box_loss(ran.WeightedRetinaNet, ran.images, ran.targets),
    "from_transformers": lambda ran: (
        sum(ran.losses.values()) > 0 and tpu_detection.load("exports/plain").class_names[1:] == ["cat", "dog"]
    ),
    "runs/pets": lambda ran: ran.metrics["mask_ap50"] > 80 and (ran.home / "runs/pets/report.html").is_file(),
}


@pytest.mark.parametrize("block", [each for each in samples("python") if not each.id.startswith(TUTORIAL.stem)])
def test_python_samples_do_what_the_manual_says(block, tutorial, xla, monkeypatch, capsys):
    monkeypatch.chdir(tutorial.home)
    export_if_used(block)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    # A small model stands in for the one that would be downloaded.
    monkeypatch.setattr(tpu_detection, "maskrcnn_resnet50_fpn", lambda **_: tiny_model(), raising=False)
    images, targets = drawn([(64, 96)] * 4, [1] * 4)
    model, photo = tiny_model(), Image.open("photos/shapes_0001.png")
    names = {
        "tpu_detection": tpu_detection,
        "torch": torch,
        "device": torch.device("cpu"),
        "model": model,
        "images": images,
        "targets": targets,
        "image": to_tensor(photo),
        "photo": photo,
        "height": 64,
        "width": 64,
        "dataset": list(zip(images, targets, strict=True)),
        "other_dataset": list(zip(images, targets, strict=True)),
        "loader": [(images, targets)],
        "train_one_step": model,
        "metric": pytest.importorskip("torchmetrics.detection").MeanAveragePrecision(),
    }
    if "# was: torchvision" in block:
        names["device"] = xla
    if "to_host" in block:
        labels = json.loads(Path("photos/annotations.json").read_text())["annotations"]
        objects = [each for each in labels if each["image_id"] == 1]
        boxes = box_convert(torch.tensor([each["bbox"] for each in objects]), "xywh", "xyxy")
        target = {"boxes": boxes, "labels": torch.tensor([each["category_id"] for each in objects])}
        names |= {"model": tpu_detection.load("runs/mine"), "loader": [([names["image"]], [target])]}
    if "stock_detr" in block:
        names |= {"stock_detr": stock_detr("detr"), "processor": stock_processor("detr")}
    exec(block, names)
    (outcome,) = (check for marker, check in OUTCOMES.items() if marker in block)
    assert outcome(SimpleNamespace(**names, printed=capsys.readouterr().out, home=tutorial.home))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
