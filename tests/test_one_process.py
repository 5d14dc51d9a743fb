"""Calls in one process, as a notebook makes them."""

import ctypes
import os
import sys
from pathlib import Path

import pytest
import torch

from tests.tiny_runs import in_new_process, output_of, tiny_config, tiny_shapes
from tpu_detection import evaluate, load, train
from tpu_detection.backend.xla.startup import running_backend
from tpu_detection.cli import main

pytest.importorskip("jaxlib")
pytestmark = pytest.mark.slow
CONFIG = tiny_config("fasterrcnn", model={"stages": 3, "num_classes": 4}, data={"canvases": [(64, 96)]})


def allocates_by_mmap():
    """glibc serves a large block by mmap, unless it was told not to. Such a block starts 16 bytes into a page."""
    malloc = ctypes.CDLL(None).malloc
    malloc.restype, malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    return malloc(2**30) % 4096 == 16


def call_in_order(folder, *order):
    os.environ.pop("TF_CPP_MIN_LOG_LEVEL", None)  # Importing jax in the test's own process has set it.
    folder, environment = Path(folder), dict(os.environ)
    data, run, config = tiny_shapes(folder / "data"), folder / "run", folder / "config.yaml"
    config.write_text(CONFIG.to_yaml())

    def command(*words):
        assert main(list(map(str, words))) == 0

    def own_loop():
        import torch_xla

        target = {"boxes": torch.tensor([[1.0, 1, 30, 30]]), "labels": torch.tensor([1])}
        model = load(run).train().to(torch_xla.device())
        sum(model([torch.rand(3, 64, 96)], [target]).values()).backward()

    calls = {
        "cpu": lambda: train(data, run, config=CONFIG, device="cpu", overwrite=True),
        "xla": lambda: train(data, run, config=CONFIG, device="xla", overwrite=True),
        "evaluate": lambda: evaluate(run, data, device="xla", precision="bf16"),
        "compile": lambda: command("compile", "--config", config, "--tpu", "v5e", "--mode", "infer"),
        "export": lambda: command("export", "--checkpoint", run, "--format", "stablehlo", "--out", folder / "out"),
        "loop": own_loop,
    }
    for number, name in enumerate(order, 1):
        result = calls[name]()
        assert name not in ("cpu", "xla") or result["device"] == name
        assert (running_backend() is None) == {"xla", "evaluate", "loop"}.isdisjoint(order[:number])
        assert name == "loop" or dict(os.environ) == environment, os.environ.items() ^ environment.items()
        assert allocates_by_mmap()
        assert not running_backend() or sys.modules["torch_xla"]._XLAC._xla_get_mat_mul_precision() == "default"


@pytest.mark.parametrize(
    "order",
    [("cpu", "export", "xla", "evaluate"), ("xla", "export", "cpu"), ("compile", "xla", "compile"), ("cpu", "loop")],
)
def test_every_order_works_and_leaves_nothing_behind(tmp_path, order):
    if "compile" in order:
        pytest.importorskip("libtpu")
    output_of(in_new_process(call_in_order, tmp_path, *order))
