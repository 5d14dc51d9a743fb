import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.runtime.test_costs import HLO
from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection import InputError, load_config, train
from tpu_detection.cli import main
from tpu_detection.commands.compile import (
    HLO_SIGNATURE,
    describe,
    estimate,
    images_seen,
    summarize,
)
from tpu_detection.inference.step import InferenceStep
from tpu_detection.models.build import build_model
from tpu_detection.runtime.device import described_slice
from tpu_detection.runtime.offline.chips import CHIPS
from tpu_detection.runtime.offline.compiler import Compiled, compile_for
from tpu_detection.runtime.offline.costs import costs_of, exchanges_of
from tpu_detection.runtime.offline.hlo import parse_module
from tpu_detection.storage.location import Location
from tpu_detection.storage.ownership import begins_with
from tpu_detection.training.blank_step import BlankStep, blank_batch, step_canvas, trace_step
from tpu_detection.training.step import TrainStep

SETTINGS = {"tpu": "v5e-8", "chips": 8, "mode": "train", "precision": "bf16", "canvas": [800, 1344], "micro_batches": 1}
STAGES = {"backbone", "fpn", "rpn", "proposals", "nms", "matching", "pooling", "heads", "losses", "optimizer"}


def stages_in(bytecode):
    return {name.decode() for name in re.findall(rb"stage_([a-z]+)", bytecode)}


def compile_command(folder, *flags):
    # A frozen backbone halves the compiler's time.
    model = {"weights_backbone": "never/downloaded", "trainable_backbone_layers": 0, "num_classes": 3}
    config = tiny_config(model=model, train={"batch_size": 128}, data={"object_slots": 8})
    (folder / "config.yaml").write_text(config.to_yaml())
    return main(["compile", "--config", str(folder / "config.yaml"), "--tpu", "v5e-64", *map(str, flags)])


@pytest.fixture
def stand_in(xla, monkeypatch):
    """Replace the compiler's process by one that returns an invented module and figures, and record its input."""
    received = SimpleNamespace(gib=1)

    def run(command, **_):
        received.topology, received.chips, folder, *received.batched = command[3:]
        received.bytecode = Path(folder, "step.mlirbc").read_bytes()
        Path(folder, "step.hlo").write_text(HLO)
        Path(folder, "stats.json").write_text(json.dumps({"bytes": received.gib * 2**30, "flops": 1e11}))
        return subprocess.CompletedProcess(command, 0, "", "")

    monkeypatch.setattr("tpu_detection.runtime.offline.compiler.subprocess", SimpleNamespace(run=run))
    monkeypatch.setattr("tpu_detection.commands.compile.require_compiler", lambda: None)
    return received


@pytest.mark.slow
def test_the_command_traces_a_training_step_and_reports_what_it_gets_back(stand_in, tmp_path, capsys):
    hlo = tmp_path / "new" / "step.mlir"
    assert compile_command(tmp_path, "--json", "--save-hlo", hlo, "--images", 1000) == 0
    assert (stand_in.topology, stand_in.chips) == ("v5e:8x8", "64") and len(stand_in.batched) >= 5
    assert stages_in(stand_in.bytecode) == STAGES
    assert "tensor<2x3x64x96xui8>" in hlo.read_text() and "f64" not in hlo.read_text()
    assert begins_with(Location.of(hlo), HLO_SIGNATURE)

    summary = json.loads(capsys.readouterr().out)
    assert [summary[key] for key in ("batch_per_chip", "canvas", "hbm_gib", "images")] == [2, [64, 96], 1, 1000]
    assert summary["estimated_hours"] == pytest.approx(2 * 128 / summary["estimated_images_per_second"] / 3600)


def test_an_inference_step_that_does_not_fit_fails_the_command(stand_in, tmp_path, capsys):
    stand_in.gib = 17
    assert compile_command(tmp_path, "--mode", "infer") == 1
    assert "It does not fit: it needs 17.0 of 16 GiB" in capsys.readouterr().out
    assert stages_in(stand_in.bytecode) == STAGES - {"matching", "losses", "optimizer"}


def test_the_report_gives_costs_per_image_by_stage_and_by_rule():
    chip, module = CHIPS["v5e"], parse_module(HLO)
    costs = costs_of(module, chip)
    summary = summarize(Compiled(2**30, costs, 1e11, 1.0, exchanges_of(module)), chip, 8, 2)
    cycles = sum(each.cycles for each in costs)
    assert summary["mcycles_per_image"] == pytest.approx(cycles / 2e6)
    assert summary["estimated_images_per_second"] == pytest.approx(16 * chip.hertz / cycles)
    assert summary["estimated_share_of_peak"] == pytest.approx(1e11 / (cycles / chip.hertz) / chip.peak_flops)
    assert list(summary["stages"])[:3] == ["backbone", "matching", "nms"]

    text = " ".join(describe(SETTINGS | summary | {"estimated_hours": 3, "images": 1000}).split())
    assert "It fits: 1.0 of 16 GiB" in text and "estimates, not timings" in text
    assert "3 hours for the config's schedule on 1,000 images" in text
    assert "backbone 2.00 0.00 matching 0.00 0.10" in text and "total 2.00 0.17" in text
    assert "no estimate: loop 0.17" in text and "all-reduce 1 op, 0.0 MiB" in text


def compile_failing(monkeypatch, status, printed):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], status, "", printed))
    return compile_for(CHIPS["v5e"], SimpleNamespace(bytecode=b"", batched=()))


@pytest.mark.parametrize(("status", "message"), [(-9, "killed by signal 9"), (1, "(?s)compiler failed.*last words")])
def test_a_compiler_that_fails_is_explained(status, message, monkeypatch):
    with pytest.raises(InputError, match=message):
        compile_failing(monkeypatch, status, "last words")


def test_a_missing_compiler_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(InputError, match=r"needs .*libtpu.*tpu-detection\[compile\]"):
        estimate(tiny_config(), "v5e", "train")


@pytest.mark.slow
def test_a_small_models_training_step_compiles_for_a_v5e(xla, tmp_path, capsys):
    pytest.importorskip("libtpu")
    pytest.importorskip("jaxlib")
    assert compile_command(tmp_path, "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["batch_per_chip"] == 2 and 0 < summary["hbm_gib"] < 1
    parts = summary["estimated_mcycles_per_image"], summary["charged_mcycles_per_image"]
    assert min(parts) > 0 and sum(parts) == pytest.approx(summary["mcycles_per_image"])
    stages = {name: sum(row.values()) for name, row in summary["stages"].items()}
    assert sum(stages.values()) == pytest.approx(summary["mcycles_per_image"])
    assert stages.pop("other", 0) < 0.1 * summary["mcycles_per_image"]
    assert set(stages) == STAGES
    assert {"gather", "scatter", "loop"} <= summary["charges"].keys()
    assert summary["collectives"].keys() == {"all-reduce"} and "all-reduce" in describe(summary)


@pytest.mark.slow
def test_the_traced_step_has_the_slots_of_the_config_and_the_matmuls_that_are_counted_without_xla(xla):
    from tests.stablehlo_matmuls import work_of

    config, device = tiny_config(train={"head_slots": 1}), described_slice("v5e-1")
    traced, canvas = trace_step(config, device, "train", 2)
    assert BlankStep(config, device, 2).training_work([canvas]) == [work_of(traced.bytecode)]
    assert set(re.findall(r"tensor<2x(\d+)x28x28xf32>", traced.text)) == {"1"}


def test_the_compiled_shapes_are_those_that_a_run_feeds(tmp_path, monkeypatch):
    def shapes(batch):
        return pytree.tree_map_only(torch.Tensor, lambda each: (each.shape, each.dtype), batch)

    fed = {}
    for cls in (TrainStep, InferenceStep):

        def spy(self, *arguments, call=cls.__call__, **options):
            fed[type(self)] = shapes(arguments[:2])
            return call(self, *arguments, **options)

        monkeypatch.setattr(cls, "__call__", spy)
    train(tiny_shapes(tmp_path / "data"), tmp_path / "run", config=tiny_config(), device="cpu")
    config = load_config(tmp_path / "run" / "config.yaml")
    canvas = step_canvas(config, "train")
    assert fed[TrainStep] == shapes(blank_batch(config, "train", 2, canvas))
    assert fed[InferenceStep] == shapes(blank_batch(config, "infer", 2, canvas)[:1])


@pytest.mark.parametrize(
    ("batch", "gib", "advice"), [(32, 27, "batch_size: 128 (16 a chip)"), (1, 20, "smaller image")]
)
def test_a_step_that_does_not_fit_gets_a_batch_to_try(batch, gib, advice):
    summary = summarize(Compiled(gib * 2**30, None, 0.0, 1.0), CHIPS["v5e"], 8, batch)
    assert not summary["fits"] and advice in describe(SETTINGS | summary)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("Ran out of memory in memory space hbm. Used 18.25G of 15.75G hbm.", 18.25),
        (f"Allocation (size={20 << 30}) would exceed memory (size={16 << 30}) :: #allocation7 [space=hbm]", 20),
        (f"Allocation (size={20 << 30}) would exceed memory (size={16 << 30})", 20),
        ("Ran out of memory in memory space vmem. Used 32.42M of 16.00M vmem.", "vmem"),
        ("Ran out of memory in memory space smem. Used 1.01M of 1.00M smem.", "smem"),
        (f"Allocation (size={20 << 30}) would exceed memory (size={128 << 20}) :: #allocation5 [space=vmem]", "vmem"),
        (f"Allocation (size={17 << 20}) would exceed memory (size={16 << 20})", "vmem"),
    ],
)
def test_only_an_overflow_of_hbm_counts_as_one(error, expected, monkeypatch):
    printed = f"Traceback\nRESOURCE_EXHAUSTED: {error}\n"
    if isinstance(expected, str):
        with pytest.raises(InputError, match=f"ran out of {expected}"):
            compile_failing(monkeypatch, 1, printed)
    else:
        assert compile_failing(monkeypatch, 1, printed).memory_bytes == expected * 2**30


@pytest.mark.parametrize(
    ("tpu", "message"),
    [
        (None, "Name the TPU"),
        ("v3-8", "no TPU 'v3-8'"),
        ("v5e-3", "no TPU"),
        ("v4-1", "no TPU"),
        ("v5e-8", "does not divide among the 8"),
    ],
)
def test_a_wrong_target_is_named(tpu, message):
    with pytest.raises(InputError, match=message):
        estimate(tiny_config(), tpu, "train")


def test_the_standard_config_is_the_standard_model():
    config = load_config(Path(__file__).parents[2] / "configs/coco/maskrcnn_r50_fpn_v5e.yaml")
    with torch.device("meta"):
        model = build_model(config, config.model.num_classes, load_weights=False)
    sampler = model.roi_heads.fg_bg_sampler
    assert (model.rpn.post_nms_top_n(), sampler.batch_size_per_image, sampler.most_positives) == (2000, 512, 128)
    assert (config.model.num_classes, step_canvas(config, "train")) == (91, (800, 1344))
    trained = {name.split(".")[0] for name, each in model.backbone.body.named_parameters() if each.requires_grad}
    assert trained == {"layer2", "layer3", "layer4"}


@pytest.mark.parametrize(("mode", "max_steps", "seen"), [("train", None, 3 * 104), ("train", 5, 40), ("infer", 5, 100)])
def test_the_hours_cover_the_whole_schedule(mode, max_steps, seen):
    assert images_seen(tiny_config(train={"batch_size": 8, "epochs": 3, "max_steps": max_steps}), mode, 100) == seen
