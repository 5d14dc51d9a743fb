"""The export formats, and what each needs installed."""

import importlib.util
from importlib.metadata import version
from typing import Literal

from tpu_detection.errors import InputError

ExportFormat = Literal["torchvision", "transformers", "pt2", "stablehlo", "onnx", "litert"]

_TO_RUN = {
    "transformers": ["transformers"],
    "stablehlo": ["jaxlib"],
    "onnx": ["onnxruntime"],
    "litert": ["ai_edge_litert"],
}
_TO_WRITE = {"stablehlo": ["torch_xla"], "onnx": ["onnx", "onnxscript"]}


def require_packages(name: ExportFormat, *, to_write: bool) -> None:
    """Each format's extra has the format's name."""
    if name == "pt2" and (found := version("torch")).startswith("2.8."):
        raise InputError(
            f"The format pt2 needs torch 2.9 or later, and this is {found}, which stores the weights as a pickle that "
            "could run code. Upgrade torch, or use --format onnx or torchvision."
        )
    needed = _TO_RUN.get(name, []) + (_TO_WRITE.get(name, []) if to_write else [])
    if missing := [package for package in needed if importlib.util.find_spec(package) is None]:
        python = ", with Python 3.11 or later" if "jaxlib" in missing else ""
        raise InputError(
            f'The format {name} needs {", ".join(missing)}. In the checkout{python}, run: pip install -e ".[{name}]"'
        )
