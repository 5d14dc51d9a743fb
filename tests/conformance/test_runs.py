"""What every family must do in the trainer and the commands."""

import json
import re
import subprocess
import sys

import pytest
import torch
from pycocotools import mask as coco_mask

import tpu_detection
from tests.commands.test_compile import stages_in
from tests.detrs import ARCHITECTURES
from tests.export.test_formats import export
from tests.families import SMALL_MODELS, lively, small_config
from tests.tiny_runs import in_new_process, logged_losses, output_of, saved_tensors
from tpu_detection.cli import main
from tpu_detection.commands.compile import estimate
from tpu_detection.config import parse_config
from tpu_detection.config.families.registry import MODELS, family_of
from tpu_detection.models.build import build_model
from tpu_detection.runtime.device import Device
from tpu_detection.training import api
from tpu_detection.training.blank_step import trace_step

SLOW_FORMATS = [pytest.param(each, marks=pytest.mark.slow) for each in ("pt2", "onnx", "stablehlo")]
SHORT = {
    "data": {"val_every": 3},
    "train": {"batch_size": 2, "max_steps": 3},
    "optimizer": {"lr": 1e-3, "clip_norm": 10},
}


@pytest.fixture(scope="module", params=SMALL_MODELS)
def run(request, shapes, tmp_path_factory):
    """Train a few steps, and yield the run's folder and config."""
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


def is_same_detection(one, other):
    masks = [each["segmentation"] for each in (one, other) if "segmentation" in each]
    both, either = (coco_mask.area(coco_mask.merge(masks, intersect)) if masks else 0 for intersect in (True, False))
    return (
        (one["image_id"], one["category_id"]) == (other["image_id"], other["category_id"])
        and one["bbox"] == pytest.approx(other["bbox"], abs=0.5)
        and one["score"] == pytest.approx(other["score"], abs=1e-3)
        and len(masks) != 1
        and both >= 0.95 * either
    )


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
    tpu_detection.evaluate(out, shapes, save_results=tmp_path / "results.json")
    found, wanted = (json.loads((each / "results.json").read_text()) for each in (tmp_path, folder))
    # Rounding reorders near ties, and then other boxes make the cut. After two steps, int8 sees little but ties.
    share = 0.3 if format == "litert" else 0.8
    assert sum(any(is_same_detection(one, other) for one in found) for other in wanted) >= share * len(wanted) > 0
    if format == "torchvision":
        script = "import sys; sys.modules['tpu_detection'] = None; import model; print(type(model.load()))"
        assert "torchvision." in subprocess.check_output([sys.executable, "-c", script], cwd=out, text=True)


@pytest.mark.parametrize("name", [name for name, kind in MODELS.items() if name != "custom" and not kind.size_of])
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


def compiled_config(name):
    """Return a small model's config, with a frozen backbone where that shortens the compile."""
    frozen = {} if name in ARCHITECTURES else {"weights_backbone": "never/downloaded", "trainable_backbone_layers": 0}
    return small_config(name, model=frozen | {"num_classes": 3}, train={"batch_size": 8}, data={"object_slots": 8})


def stages_of(name):
    return {"backbone", "decoder" if name in ARCHITECTURES else "heads", "matching", "losses"}


NOT_RCNNS = list(SMALL_MODELS)[1:]
"""The tests of the command `compile` cover the R-CNN."""


@pytest.mark.slow
@pytest.mark.parametrize("name", NOT_RCNNS)
def test_a_step_traces_for_a_slice_with_its_stages_named(name, xla):
    traced, _ = trace_step(compiled_config(name), Device("tpu", "bf16", xla, 4), "train", 2)
    assert stages_of(name) <= stages_in(traced.bytecode)
    assert re.search(r"tensor<8x3x\d+x\d+xui8>", traced.text) and traced.batched


@pytest.mark.slow
@pytest.mark.parametrize("name", NOT_RCNNS)
def test_a_step_compiles_for_a_slice_and_exchanges_only_sums(name, xla):
    pytest.importorskip("libtpu")
    pytest.importorskip("jaxlib")
    summary = estimate(compiled_config(name), "v5e-4", "train")
    assert summary["fits"] and summary["collectives"].keys() == {"all-reduce"}
    assert stages_of(name) <= summary["stages"].keys()


def train_each(data, out, device):
    for name in NOT_RCNNS:
        model = SMALL_MODELS[name](4)
        model.canvases = [model.inputs.layout((64, 96))[1]]
        # The DETRs' recipes use AdamW, which takes a full step along any gradient, even one that is all rounding error.
        # At a higher learning rate those steps would drive the two runs apart.
        overrides = {"optimizer.lr": 1e-5} if name in ARCHITECTURES else {}
        tpu_detection.train(data, f"{out}/{name}", model=model, config=SHORT, overrides=overrides, device=device)


def assert_same_adamw_state(name, ours, expected):
    """Compare each of AdamW's moments, and how far the weights have moved in all."""
    for kind in ("momentum/", "square/"):
        moments = {key: value for key, value in expected.items() if key.startswith(kind)}
        floor = 1e-3 * max(value.norm() for value in moments.values())
        for key, value in moments.items():
            assert (ours[key] - value).norm() <= 0.01 * max(value.norm(), floor), (name, key)
    initial = {key: value for key, value in SMALL_MODELS[name](4).named_parameters() if key in expected}
    moved, apart = (
        torch.cat([(expected[key] - other[key]).flatten() for key in initial]).norm() for other in (initial, ours)
    )
    assert apart < 0.1 * moved, name


@pytest.mark.slow
def test_two_chips_train_as_the_cpu_does(xla, shapes, tmp_path):
    """R-CNN draws samples, so tests/training/test_slices.py compares it with one XLA device instead."""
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
        if one.name in ARCHITECTURES:
            assert_same_adamw_state(one.name, saved_tensors(two, 3), saved_tensors(one, 3))
