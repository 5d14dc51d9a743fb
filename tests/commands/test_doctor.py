import json
import sys

import pytest
import torch

from tests.tiny_runs import in_new_process, output_of
from tpu_detection import InputError
from tpu_detection.cli import main
from tpu_detection.commands import benchmark
from tpu_detection.commands.doctor_checks import DeviceChecks
from tpu_detection.machine import environment
from tpu_detection.runtime.device import Device

KAGGLE = {"torch": "2.8.0+cpu", "torchvision": "0.23.0", "torch_xla": "2.8.0", "libtpu": "0.0.17"}
OLD_COLAB = {"torch": "2.9.0", "torchvision": "0.24.0", "torch_xla": "2.9.0", "libtpu": "0.0.21.1"}
COLAB = {"torch": "2.14.1", "torchvision": "0.29.1", "torch_tpu": "0.2.0", "libtpu": "0.0.50", "jax": "0.11.2"}


def doctor_on_chips():
    sys.exit(main(["doctor", "--benchmark", "--json"]))


@pytest.mark.slow
def test_a_sound_machine_passes_on_two_chips(xla):
    printed = output_of(in_new_process(doctor_on_chips, CPU_NUM_DEVICES="2"))
    report = json.loads(printed.splitlines()[-1])
    assert report["passed"] and sum(text.startswith("ok: ") for _, text in report["lines"]) == 9
    timing = report["benchmark"]
    assert (timing["chips"], timing["fallbacks"], timing["measured_over_estimated"]) == (2, 0, None)
    assert timing["images_per_second_per_chip"] > 0 and "not a TPU" in printed


@pytest.mark.large
def test_torchtpu_passes_on_its_cpu_plugin(tpu, capsys):
    assert main(["doctor", "--benchmark", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    lines = dict(report["lines"])
    assert sum(text.startswith("ok: ") for text in lines.values()) == 9
    assert "through TorchTPU" in lines["Device"] and "not a TPU" in lines["Device"]
    assert float(lines["Host memory"].split()[0]) >= report["benchmark"]["peak_host_gib"] > 0.3


def test_a_chips_timing_stands_beside_its_estimate(monkeypatch):
    monkeypatch.setattr(benchmark, "_time_steps", lambda config, device, batch: (300.0, batch / 20, 0))
    monkeypatch.setattr(benchmark, "tpu_chips", lambda: ["v5e"] * 8)
    timing = benchmark.benchmark(Device("tpu", "fp32", torch.device("cpu"), 8))
    estimate = 197e12 / 131072 / 1e6 / json.loads(benchmark.ESTIMATES.read_text())["v5e"]
    assert timing["measured_over_estimated"] == pytest.approx(20 / estimate, rel=0.01)
    assert f"times our estimate of {estimate:.1f}" in benchmark.describe(timing)


def test_misplaced_anchors_are_caught(monkeypatch):
    monkeypatch.setattr("tpu_detection.models.common.anchors.floor_divide", lambda a, b: (a * ((1 - 2**-22) / b)).int())
    checks = DeviceChecks()
    checks.open("cpu")
    with pytest.raises(InputError, match="Anchors are misplaced"):
        checks.compare_grids()


def test_a_wrong_kernel_is_caught(monkeypatch, capsys):
    from tpu_detection import ops

    exact = ops.roi_align
    monkeypatch.setattr(ops, "roi_align", lambda features, *rest: exact(features.bfloat16().float(), *rest))
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "FAILED: RoIAlign" in capsys.readouterr().out


@pytest.mark.parametrize("versions", [KAGGLE, OLD_COLAB, COLAB])
def test_the_notebook_platforms_have_no_fault(versions, monkeypatch):
    monkeypatch.setattr(environment, "version_of", versions.get)
    assert list(environment.version_faults(has_chips=True)) == []


@pytest.mark.parametrize(
    ("versions", "variables", "cure"),
    [
        (KAGGLE | {"libtpu": "0.0.23"}, {}, 'pip install "libtpu==0.0.17.*"'),
        (OLD_COLAB | {"libtpu": None}, {}, 'has none. Run: pip install "libtpu==0.0.21.*"'),
        (OLD_COLAB | {"torch_xla": None}, {}, 'pip install "tpu-detection[tpu]"'),
        (COLAB | {"jax": None}, {}, 'needs jax here. Run: pip install "tpu-detection[torchtpu]"'),
        (OLD_COLAB | {"torch_xla": "2.8.0"}, {}, 'pip install "torch==2.8.*"'),
        (OLD_COLAB | {"torchvision": "0.23.0"}, {}, 'pip install "torchvision==0.24.*"'),
        (OLD_COLAB, {"PJRT_DEVICE": "CPU"}, "keeps XLA off the TPU. Unset it"),
        (OLD_COLAB, {"XLA_USE_BF16": "1"}, "use --precision bf16"),
        (OLD_COLAB, {"TPU_SKIP_MDS_QUERY": "1"}, "or set TPU_ACCELERATOR_TYPE"),
    ],
)
def test_each_known_fault_gets_its_cure(versions, variables, cure, monkeypatch, capsys):
    monkeypatch.setattr(environment, "version_of", versions.get)
    monkeypatch.setattr("tpu_detection.commands.doctor.count_tpu_chips", lambda: 4)
    monkeypatch.setattr("tpu_detection.commands.doctor._try_device", lambda *_: True)
    monkeypatch.setattr(environment.os, "environ", variables)
    assert main(["doctor"]) == 1
    assert cure in capsys.readouterr().out
