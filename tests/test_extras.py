import sys

import pytest

from tpu_detection import InputError
from tpu_detection.backend.torchtpu import startup
from tpu_detection.extras import require_extra


def test_only_the_missing_modules_are_named(monkeypatch):
    require_extra("onnx", "Exporting", "json")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r'^Exporting needs onnx\. Run: pip install "tpu-detection\[onnx\]"$'):
        require_extra("onnx", "Exporting", "json", "onnx")


def test_torchtpu_asks_for_jax_and_its_python(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(InputError, match=r"needs jax, with Python 3\.11 or later.*\[torchtpu\]"):
        startup.start(None)
