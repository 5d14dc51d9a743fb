import sys

import pytest
import torch

from tpu_detection import InputError
from tpu_detection.backend.xla import startup
from tpu_detection.runtime.device import open_device


@pytest.fixture
def pci(tmp_path, monkeypatch):
    monkeypatch.setattr("tpu_detection.machine.pci._DEVICES", tmp_path)

    def plug(slot, vendor, device):
        (tmp_path / slot).mkdir()
        (tmp_path / slot / "vendor").write_text(f"{vendor}\n")
        (tmp_path / slot / "device").write_text(f"{device}\n")

    return plug


def test_the_device_tpu_insists_on_one(pci, monkeypatch):
    pci("network", "0x1ae0", "0x0042")
    with pytest.raises(InputError, match="has no TPU"):
        open_device("tpu")
    pci("chip", "0x1ae0", "0x0063")
    monkeypatch.setenv("TPU_LIBRARY_PATH", "libtpu.so")
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(InputError, match="PJRT_DEVICE=CPU keeps XLA off the TPU"):
        open_device()
    monkeypatch.delenv("TPU_LIBRARY_PATH")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match="libtpu is missing"):
        open_device()


def test_a_missing_torch_xla_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(InputError, match=r'pip install "tpu-detection\[xla\]"'):
        open_device("xla")
    assert "LD_LIBRARY_PATH" in startup._import_advice(ImportError("libpython3.11.so.1.0: no such file"), "xla")


def test_a_busy_tpu_is_explained(xla, monkeypatch):
    def busy():
        raise RuntimeError("open(/dev/vfio/0): Device or resource busy")

    monkeypatch.setattr("torch_xla.device", busy)
    with pytest.raises(InputError, match="Another process holds the TPU"):
        open_device("xla")


@pytest.mark.parametrize(("precision", "level"), [("bf16", "DEFAULT"), ("fp32", "HIGHEST")])
def test_fp32_asks_for_exact_matmuls(xla, precision, level):
    from torch_xla import backends
    from torch_xla.core import xla_model

    matrix, before = torch.ones(2, 3, 3).to(xla), backends.get_mat_mul_precision()
    with open_device("xla", precision).matmul_precision():
        assert f"[{level}, {level}]" in xla_model.get_stablehlo([matrix @ matrix])
    assert backends.get_mat_mul_precision() == before


def test_the_device_is_what_the_runtime_reports(xla, pci, monkeypatch):
    pci("chip", "0x1ae0", "0x0063")
    monkeypatch.setenv("TPU_LIBRARY_PATH", "libtpu.so")
    monkeypatch.delenv("PJRT_DEVICE")
    with pytest.raises(InputError, match=r"already runs on the CPU in this process.*Restart"):
        open_device()
    monkeypatch.setattr("torch_xla._XLAC._xla_get_runtime_devices", lambda: ["TPU:0"])
    monkeypatch.setattr("tpu_detection.backend.TORCH_XLA.keep_programs", lambda: None)
    assert (open_device("xla").name, open_device("xla").precision) == ("tpu", "bf16")
