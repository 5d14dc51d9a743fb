"""What every family must do in the trainer and the commands."""

import json
import re
import subprocess
import sys

import pytest
import torch

import tpu_detection
from tests.detrs import ARCHITECTURES
from tests.export.test_formats import export
from tests.families import SMALL_MODELS, lively, small_config
from tests.tiny_runs import in_new_process, logged_losses, output_of, saved_tensors
from tpu_detection.cli import main
from tpu_detection.commands.compile import estimate
from tpu_detection.config import parse_config
from tpu_detection.config.families.registry import MODELS, family_of
from tpu_detection.models.build import build_model
from tpu_detection.training import api

SLOW_FORMATS = [pytest.param(each, marks=pytest.mark.slow) for each in ("pt2", "onnx", "stablehlo")]
SHORT = {
    "data": {"val_every": 3},
    "train": {"batch_size": 2, "max_steps": 3},
    "optimizer": {"lr": 1e-3, "clip_norm": 10},
}


@pytest.fixture(scope="module", params=SMALL_MODELS)
def run(request, shapes, tmp_path_factory):
    """A run's folder and config."""
    config = small_config(request.param, **SHORT)
    if not config.model.inputs.fixed_size:
        config = config.updated(data={"canvases": [(64, 96)]})
    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "build_model", lively)
        tpu_detection.train(shapes, folder, config=config, device="cpu")
        yield folder, config


def test_a_run_resumes_scores_and_predicts(run, shapes, tmp_path):
    folder, config = run
    assert not tpu_detection.train(shapes, tmp_path / "run", config=config, device="cpu", max_hours=1e-9)["finished"]
    metrics = tpu_detection.train(shapes, tmp_path / "run", config=config, device="cpu")
    assert metrics["resumed_from_step"] == 1 and (tmp_path / "run" / "report.html").is_file()
    torch.testing.assert_close(saved_tensors(tmp_path / "run", 3), saved_tensors(folder, 3), rtol=0, atol=0)

    tpu_detection.evaluate(folder, shapes, device="cpu", save_results=tmp_path / "results.json")
    assert (
        json.loads((tmp_path / "results.json").read_text()) == json.loads((folder / "results.json").read_text()) != []
    )
    flags = ["--checkpoint", folder, shapes, "--out", tmp_path / "found", "--score-threshold", 0, "--device", "cpu"]
    assert main(["predict", *map(str, flags)]) == 0
    images = json.loads((tmp_path / "found" / "predictions.json").read_text())["images"]
    assert min(each["label"] for image in images for each in image["detections"]) >= 1


@pytest.mark.parametrize("format", ["torchvision", "transformers", *SLOW_FORMATS, "litert"])
def test_an_export_works_or_is_refused_by_name(run, format, shapes, tmp_path, capsys):
    folder, config = run
    out, exports = tmp_path / "export", family_of(config.model.name).exports
    if format not in exports:
        assert export(folder, format, out) == 1 and not out.exists()
        assert (
            f"{config.model.name} has no {format} export. Use one of: {', '.join(exports)}" in capsys.readouterr().err
        )
        return
    assert export(folder, format, out, "--data", shapes) == 0, capsys.readouterr().err
    checked = json.loads((out / "export.json").read_text())["verification"]
    assert checked["matched"] >= 0.8 * checked["detections"] > 0
    assert tpu_detection.evaluate(out, shapes)["box_ap"] >= 0
    if format == "torchvision":
        script = "import sys; sys.modules['tpu_detection'] = None; import model; print(type(model.load()))"
        assert "torchvision." in subprocess.check_output([sys.executable, "-c", script], cwd=out, text=True)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "custom"])
def test_a_config_knows_its_models_inputs_and_task_without_building_it(name):
    backbone = {"backbone": "resnet18"} if MODELS[name].takes_backbone else {}
    config = parse_config({"model": {"name": name} | backbone}, "the test")
    if name in ARCHITECTURES:
        pytest.importorskip("transformers")
    with torch.device("meta" if "ssdlite" not in name else "cpu"):
        model = build_model(config, 3)
        stock = (
            model
            if backbone or name in ARCHITECTURES
            else getattr(tpu_detection, name)(weights=None, weights_backbone=None)
        )
    assert config.model.inputs == model.inputs == stock.inputs and model.outputs.task == config.model.task


@pytest.mark.slow
@pytest.mark.parametrize("name", list(SMALL_MODELS)[1:])  # The command's own test compiles an R-CNN.
def test_a_step_compiles_for_a_slice_and_exchanges_only_sums(name, xla):
    pytest.importorskip("libtpu")
    pytest.importorskip("jaxlib")
    frozen = {"weights_backbone": "never/downloaded", "trainable_backbone_layers": 0, "num_classes": 3}
    if name in ARCHITECTURES:
        frozen = {"num_classes": 3}
    config = small_config(name, model=frozen, train={"batch_size": 8}, data={"object_slots": 8})
    summary = estimate(config, "v5e-4", "train")
    assert summary["fits"] and summary["collectives"].keys() == {"all-reduce"}
    assert {"backbone", "decoder" if name in ARCHITECTURES else "heads", "matching", "losses"} <= summary[
        "stages"
    ].keys()


def train_each(data, out, device):
    for name, new_model in SMALL_MODELS.items():
        model = new_model(4) if name != "fasterrcnn" else None
        if model is not None:
            model.canvases = [model.inputs.layout((64, 96))[1]]
            # AdamW takes whole steps along the rounding errors of a bias whose true gradient is 0, and at a higher
            # rate the small D-FINE multiplies rounding errors by ten in each step.
            overrides = {"optimizer.name": "sgd", "optimizer.lr": 1e-4} if name in ARCHITECTURES else {}
            tpu_detection.train(data, f"{out}/{name}", model=model, config=SHORT, overrides=overrides, device=device)


@pytest.mark.slow
def test_two_chips_train_as_the_cpu_does(xla, shapes, tmp_path):
    """R-CNN draws samples, so tests/training/test_slices.py holds it to one XLA device instead."""
    process = in_new_process(train_each, shapes, tmp_path / "two", "xla", CPU_NUM_DEVICES="2")
    train_each(shapes, tmp_path / "one", "cpu")
    assert not re.search("traced anew|fell back", output_of(process))
    for one in (tmp_path / "one").iterdir():
        two = tmp_path / "two" / one.name
        metrics = json.loads((two / "metrics.json").read_text())
        assert [metrics[key] for key in ("devices", "compiles", "fallbacks")] == [2, 2, 0]
        assert logged_losses(two) == pytest.approx(logged_losses(one), rel=1e-4)
        found, wanted = (
            [each["score"] for each in json.loads((run / "results.json").read_text())] for run in (two, one)
        )
        assert found == pytest.approx(wanted, abs=1e-4) and wanted
