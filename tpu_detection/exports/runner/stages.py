"""The int8 stages, in a LiteRT interpreter."""

import ctypes
import importlib
import os
import platform
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

_DELEGATES = {"Linux": "libedgetpu.so.1", "Darwin": "libedgetpu.1.dylib", "Windows": "edgetpu.dll"}


class Quantized(NamedTuple):
    """A quantized array stands for (values - zero_point) * scale."""

    values: np.ndarray
    scale: float = 1.0
    zero_point: int = 0

    def real(self, index: Any = ...) -> np.ndarray:
        return (self.values[index].astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)


class Stage(Protocol):
    shape: tuple[int, ...]
    """The shape of the input."""

    def __call__(self, values: np.ndarray) -> list[Quantized]: ...


class LiteStage:
    def __init__(self, path: Path, threads: int | None, delegate: Any) -> None:
        self._interpreter = _runtime().Interpreter(
            model_path=str(path),
            num_threads=threads or min(os.cpu_count() or 1, 8),
            experimental_delegates=[delegate] if delegate else None,
        )
        self._interpreter.allocate_tensors()
        (self._input,) = self._interpreter.get_input_details()
        # The Edge TPU compiler keeps the outputs' names, which begin with their number, but not their order.
        self._outputs = sorted(self._interpreter.get_output_details(), key=lambda each: each["name"])
        self.shape = tuple(self._input["shape"].tolist())

    def __call__(self, values: np.ndarray) -> list[Quantized]:
        scale, zero_point = self._input["quantization"]
        steps = values * np.float32(1 / scale)
        steps += np.float32(zero_point)
        np.rint(np.clip(steps, -128, 127, out=steps), out=steps)
        self._interpreter.set_tensor(self._input["index"], steps.astype(np.int8))
        self._interpreter.invoke()
        return [Quantized(self._interpreter.get_tensor(each["index"]), *each["quantization"]) for each in self._outputs]


def edge_tpu_delegate() -> Any:
    """Load the Edge TPU's delegate, or return None if there is no Edge TPU or its library is not installed."""
    try:
        library = _DELEGATES[platform.system()]
        ctypes.CDLL(library)  # The interpreter prints a traceback if it is the one to find that missing.
        return _runtime().load_delegate(library)
    except (OSError, ValueError, KeyError):
        return None


def _runtime() -> Any:
    """Import LiteRT's interpreter from either package. Coral's own boards come with the older one."""
    for package in ("ai_edge_litert", "tflite_runtime"):
        try:
            return importlib.import_module(f"{package}.interpreter")
        except ImportError:
            continue
    raise ImportError("The runner needs a LiteRT interpreter. Run: pip install ai-edge-litert")
