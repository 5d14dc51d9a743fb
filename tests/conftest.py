"""Keeps torch_xla on its CPU backend, offers the devices that are there, and finds the optional data sets."""

import os
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

os.environ["PJRT_DEVICE"] = "CPU"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# On a machine with chips, torch_xla refuses to skip the metadata query unless it is told their type.
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
# New runs would otherwise train in bf16 on some CPUs, and the tests compare with float32.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_VNNI")

DATA = Path(os.environ.get("TPU_DETECTION_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
ON_THE_NEWEST_TORCH = ("conformance", "parity", "ops", "models", "rcnn", "graph", "export", "inference", "loading")
"""The CPU tests in these folders also run in TorchTPU's environment, since torch_xla pins an old torch."""


def pytest_configure():
    from tpu_detection.machine.allocator import keep_freed_memory

    keep_freed_memory()  # As the command does on XLA's CPU backend.
    # Hypothesis draws from the constants of whichever modules are loaded, so a seeded test would depend on the others.
    if hasattr(providers, "_local_constants"):
        providers._get_local_constants = lambda: providers._local_constants


def _data_set(name):
    if not (DATA / name).is_dir():
        pytest.skip(f"{name} may not be redistributed; set TPU_DETECTION_TEST_DATA to a folder that holds it")
    return DATA / name


@pytest.fixture(scope="session")
def pennfudan():
    return _data_set("PennFudanPed")


@pytest.fixture(scope="session")
def tiny_coco():
    return _data_set("tiny_coco")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    from tests.tiny_runs import tiny_shapes

    return tiny_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def xla():
    pytest.importorskip("torch_xla")
    from tpu_detection.runtime.device import open_device

    return open_device("xla").torch


@pytest.fixture(scope="session")
def tpu():
    """Return TorchTPU's device, which scripts/on_cpu_plugin.sh provides."""
    from tpu_detection.backend import TORCH_TPU
    from tpu_detection.runtime.device import open_device

    if not TORCH_TPU.chips():
        pytest.skip("TorchTPU is not here; scripts/test_torchtpu.sh runs this")
    return open_device("tpu").torch


@pytest.fixture(scope="session")
def chip(request):
    """Return the device of whichever front end this environment has."""
    from tpu_detection.backend import TORCH_TPU

    return request.getfixturevalue("tpu" if TORCH_TPU.chips() else "xla")


@pytest.fixture(autouse=True)
def only_tests_of_torchtpu_see_its_chip(request, monkeypatch):
    """Keep the CPU as the default device in all other tests."""
    if not request.node.get_closest_marker("torchtpu"):
        from tpu_detection.machine.pci import count_tpu_chips

        monkeypatch.setattr("tpu_detection.runtime.device.has_tpu", count_tpu_chips)


@pytest.fixture(params=["cpu", "xla", "tpu", "cuda"])
def device(request):
    import torch

    if request.param in ("xla", "tpu"):
        return request.getfixturevalue(request.param)
    return torch.device(request.param)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests, and drop the cases of absent devices, which would otherwise fill a page with skips."""
    import torch

    from tpu_detection.backend import TORCH_TPU

    for item in items:
        if _device_of(item) in ("xla", "tpu") and item.get_closest_marker("slow_on_xla"):
            item.add_marker(pytest.mark.slow)
        if _device_of(item) == "tpu" or {"tpu", "chip"} & set(item.fixturenames):
            item.add_marker(pytest.mark.torchtpu)
        if item.path.parent.name in ON_THE_NEWEST_TORCH and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.newest_torch)
    torch.backends.cudnn.allow_tf32 = False
    absent = {"xla" if TORCH_TPU.chips() else "tpu", *([] if torch.cuda.is_available() else ["cuda"])}
    items[:] = [item for item in items if absent.isdisjoint([_device_of(item), *item.fixturenames])]


def _device_of(item):
    return item.callspec.params.get("device") if hasattr(item, "callspec") else None
