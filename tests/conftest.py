"""Keeps torch_xla on its CPU backend, and finds the optional data sets."""

import os
from pathlib import Path

import pytest

os.environ["PJRT_DEVICE"] = "CPU"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# On a machine with chips, torch_xla refuses to skip the metadata query unless it is told their type.
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")

DATA = Path(os.environ.get("TPU_DETECTION_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_configure():
    from tpu_detection.machine.allocator import keep_freed_memory

    keep_freed_memory()  # As the command does on XLA's CPU backend.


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


@pytest.fixture(params=["cpu", "xla", "cuda"])
def device(request):
    import torch

    if request.param == "xla":
        return request.getfixturevalue("xla")
    return torch.device(request.param)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run the CUDA cases only where there is a GPU, without a page of skips elsewhere."""
    import torch

    for item in items:
        if _device_of(item) == "xla" and item.get_closest_marker("slow_on_xla"):
            item.add_marker(pytest.mark.slow)
    if torch.cuda.is_available():
        torch.backends.cudnn.allow_tf32 = False
    else:
        items[:] = [item for item in items if _device_of(item) != "cuda"]


def _device_of(item):
    return item.callspec.params.get("device") if hasattr(item, "callspec") else None
