import pytest

from tpu_detection.cli import main
from tpu_detection.runtime import environment

KAGGLE = {"torch": "2.8.0+cpu", "torchvision": "0.23.0", "torch_xla": "2.8.0", "libtpu": "0.0.17"}
COLAB = {"torch": "2.9.0", "torchvision": "0.24.0", "torch_xla": "2.9.0", "libtpu": "0.0.21.1"}


def test_a_sound_machine_passes(xla, capsys):
    assert main(["doctor", "--device", "xla"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" ok: ") == 5 and "torch_xla     2." in printed and "not a TPU" in printed


def test_a_wrong_kernel_is_caught(monkeypatch, capsys):
    from tpu_detection import ops

    exact = ops.roi_align
    monkeypatch.setattr(ops, "roi_align", lambda features, *rest: exact(features.bfloat16().float(), *rest))
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "FAILED: RoIAlign" in capsys.readouterr().out


@pytest.mark.parametrize("versions", [KAGGLE, COLAB])
def test_the_notebook_platforms_have_no_fault(versions, monkeypatch):
    monkeypatch.setattr(environment, "version_of", versions.get)
    assert list(environment.version_faults(has_chips=True)) == []


@pytest.mark.parametrize(
    ("versions", "variables", "cure"),
    [
        (KAGGLE | {"libtpu": "0.0.23"}, {}, 'pip install "libtpu==0.0.17.*"'),
        (COLAB | {"libtpu": None}, {}, 'has none. Run: pip install "libtpu==0.0.21.*"'),
        (COLAB | {"torch_xla": None}, {}, 'pip install ".[tpu]"'),
        (COLAB | {"torch_xla": "2.8.0"}, {}, 'pip install "torch==2.8.*"'),
        (COLAB | {"torchvision": "0.23.0"}, {}, 'pip install "torchvision==0.24.*"'),
        (COLAB, {"PJRT_DEVICE": "CPU"}, "keeps XLA off the TPU. Unset it"),
        (COLAB, {"XLA_USE_BF16": "1"}, "use --precision bf16"),
        (COLAB, {"TPU_SKIP_MDS_QUERY": "1"}, "or set TPU_ACCELERATOR_TYPE"),
    ],
)
def test_each_known_fault_gets_its_cure(versions, variables, cure, monkeypatch, capsys):
    monkeypatch.setattr(environment, "version_of", versions.get)
    monkeypatch.setattr("tpu_detection.engine.doctor.count_tpu_chips", lambda: 4)
    monkeypatch.setattr("tpu_detection.engine.doctor._try_device", lambda _: True)
    monkeypatch.setattr(environment.os, "environ", variables)
    assert main(["doctor"]) == 1
    assert cure in capsys.readouterr().out
