"""What the programs that TorchTPU gets hold, and how they run."""

import copy
import itertools
import re
import signal
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.detectors import drawn, tiny_model
from tests.families import with_own_draws
from tests.tiny_runs import in_new_process, output_of, saved_tensors, signal_at_step, tiny_config
from tpu_detection import InputError, audit, evaluate, train
from tpu_detection.backend import TORCH_TPU
from tpu_detection.backend.torchtpu import private
from tpu_detection.backend.torchtpu.recorder import record
from tpu_detection.config import OptimizerConfig
from tpu_detection.ops import pooling
from tpu_detection.runtime.device import open_device
from tpu_detection.runtime.program import Program
from tpu_detection.training import schedule
from tpu_detection.training.step import TrainStep

CONFIG = tiny_config(
    data={"canvases": [(64, 96)]}, train={"epochs": 4, "max_steps": 12, "eval_every": 4}, optimizer={"ema": 0.9}
)


def text_of(step, batch):
    with step._device.matmul_precision():
        arguments = *step._device.upload(batch), torch.ones(2).to(step._device.torch)
        return private.module_text(record(step.compute, arguments).module())


def test_every_private_name_is_there(tpu):
    assert all(callable(private.find(name)) for name in private.NAMES)
    with pytest.raises(InputError, match=r"has no sync:gone.*torch-tpu==0\.2"):
        private.find("sync:gone")


def test_the_default_device_is_the_tpu_in_bf16(tpu):
    device = open_device()
    assert (device.name, device.precision, device.front_end) == ("tpu", "bf16", TORCH_TPU)


def test_the_kernels_keep_their_form(tpu, monkeypatch):
    monkeypatch.setattr(pooling, "_TILE_BYTES", 8000)
    model = with_own_draws(tiny_model())
    text = text_of(TrainStep(model, open_device(), OptimizerConfig()), model.pad(*drawn([(100, 140)] * 2, (1, 2))))
    assert not re.findall(r"f64|stablehlo\.sort|chlo\.scan|reverse = \[true", text)
    assert "stablehlo.while" in text and "optimization_barrier" in text
    assert re.search(r"dot_general.*-> tensor<1x8x7x\d+x8xbf16>", text)  # An image's tile of RoIs, with no reshape.
    text = re.sub(r".*stablehlo\.(iota|convert).*", "", text)  # `arange` counts in 64 bits, and XLA folds the cast.
    sizes = [torch.Size(map(int, shape.split("x")[:-1])).numel() for shape in re.findall(r"tensor<([\dx]*)i64>", text)]
    assert max(sizes, default=0) < 500


@pytest.mark.parametrize(
    "settings",
    [{"padding": 1}, {"stride": 2}, {"stride": (3, 2), "padding": (2, 0), "dilation": 2, "groups": 2}],
    ids=str,
)
def test_convolutions_in_their_other_form_are_the_cpus(tpu, settings):
    def both_ways(images, weight, bias):
        inputs = [each.detach().requires_grad_() for each in (images, weight, bias)]
        maps = F.conv2d(*inputs[:2], **settings)
        restored = F.conv_transpose2d(maps, *inputs[1:], output_padding=int("stride" in settings), **settings)
        return restored.detach(), *torch.autograd.grad(restored, inputs, restored.detach())

    inputs = torch.randn(2, 4, 11, 14), torch.randn(6, 4 // settings.get("groups", 1), 3, 2), torch.randn(4)
    found = [each.cpu() for each in Program(both_ways, [], tpu)(*inputs)]
    torch.testing.assert_close(found, list(both_ways(*inputs)), rtol=1e-3, atol=1e-2)


def test_the_state_is_updated_in_place(tpu):
    total = torch.zeros(1000).to(tpu)
    program = Program(lambda step: total.add_(step).sum(), [total], tpu)
    for call in range(1, 6):
        before = total.detach()
        assert program(torch.ones(1000)).item() == 1000 * call
        with pytest.raises(RuntimeError, match="donated"):
            before.cpu()


def test_a_tensor_that_a_step_caches_gets_its_values(tpu):
    model = torch.nn.Module()

    def scaled(values):
        model.table = model.table if hasattr(model, "table") else values * 3
        return values + model.table

    program = Program(scaled, [], tpu, model)
    assert [program(torch.full((2,), value)).cpu()[0] for value in (1.0, 2.0, 5.0, 7.0)] == [4, 5, 8, 10]


def test_a_python_number_that_keeps_changing_stops_compiling(tpu):
    count = itertools.count(2)
    program = Program(lambda values: (values * next(count)).exp().log(), [], tpu)
    with audit(lines=False) as report:
        for expected in range(2, 12):
            assert program(torch.ones(3)).cpu().tolist() == pytest.approx([expected] * 3)
            report.step()
    assert not any(each.compiles for each in report.steps[6:]), str(report)


def train_until(data, out, stop_at, compiles):
    schedule.learning_rate = signal_at_step(int(stop_at), lambda: signal.raise_signal(signal.SIGTERM))
    with audit(lines=False) as report:
        try:
            train(data, out, config=CONFIG, profile=True)
        finally:
            assert report.compiles == int(compiles), str(report)


def test_a_stopped_run_loads_its_program_and_ends_with_the_very_weights(tpu, shapes, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    output_of(in_new_process(train_until, shapes, parts, 3, 1), 128 + signal.SIGTERM)
    output_of(in_new_process(train_until, shapes, parts, 0, 1))  # It compiles only the inference step.
    assert list(parts.glob("profile/plugins/profile/*/*.xplane.pb"))
    metrics = train(shapes, whole, config=CONFIG)
    assert [metrics[key] for key in ("device", "precision", "compiles", "nonfinite_steps")] == ["tpu", "bf16", 2, 0]
    torch.testing.assert_close(saved_tensors(parts, 12), saved_tensors(whole, 12), rtol=0, atol=0)
    assert evaluate(whole, shapes, device="cpu")["box_ap"] == pytest.approx(metrics["box_ap"], abs=2)
    assert (
        train(shapes, tmp_path / "on", config=CONFIG, resume_from=parts, max_steps=13, epochs=5, device="cpu")["steps"]
        == 13
    )


def as_a_world_of_one():
    device, model = open_device("tpu", "fp32"), tiny_model("box")
    model.backbone.body["0"].insert(1, torch.nn.BatchNorm2d(8))
    batch = model.pad(*drawn([(100, 140)] * 2, (1, 2)))
    plain = TrainStep(copy.deepcopy(model), open_device("cpu"), OptimizerConfig())
    step = TrainStep(model, device, OptimizerConfig())
    assert text_of(step, batch).count("stablehlo.all_reduce") > len(list(model.parameters()))
    with audit(lines=False) as report:
        for _ in range(3):
            torch.testing.assert_close(step(*batch, 1e-3).losses.cpu(), plain(*batch, 1e-3).losses, rtol=0, atol=1e-4)
            report.step()
    assert [(each.compiles, each.executions) for each in report.steps] == [(1, 1), (0, 1), (0, 1)], str(report)


def test_under_torchrun_the_all_reduce_is_inside_the_one_program(tpu):
    call = f"import runpy; runpy.run_path({__file__!r})['as_a_world_of_one']()"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--no-python", sys.executable, "-c", call]
    output_of(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
