"""The export formats, one record each. A format's code is imported when it is called, so `--help` stays quick."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tpu_detection.errors import InputError
from tpu_detection.extras import require_extra

if TYPE_CHECKING:
    from tpu_detection.config import ModelConfig


class ExportFormat(NamedTuple):
    write: Callable[..., Any]
    """Writes an `ExportJob`. A format that quantizes returns a detecting function that runs its layers in float."""
    load: Callable[..., Any]
    """Takes the folder, its manifest and a score threshold, and returns a function that detects."""
    packages: tuple[str, ...] = ()
    """The modules that loading needs. They come with the extra that has the format's name."""
    writing_packages: tuple[str, ...] = ()
    supports: Callable[["ModelConfig"], bool] = lambda model: True
    """Tells whether the format can hold this model, given that `Family.exports` lists the format."""
    takes_batches: bool = True
    """True if the loaded function maps an `ImageBatch` to `Instances`, and False if one image to `Detection`s.

    An export with a file for any size always takes one image.
    """
    other_files: str = ""
    """A pattern for the files that it writes and its manifest does not list."""


def _lazy(name: str) -> Callable[..., Any]:
    return lambda *arguments: resolve_name(f"{__package__}.{name}")(*arguments)


_GRAPHS = _lazy("graph:write_graphs"), _lazy("graph:load_graphs")
_RUNNER = "|".join(path.stem for path in Path(__file__).with_name("runner").glob("*.py"))
FORMATS = {
    "torchvision": ExportFormat(
        _lazy("torchvision_format:write"),
        _lazy("torchvision_format:load"),
        supports=lambda model: model.backbone_library == "torchvision",
        takes_batches=False,
        other_files=r"model\.py",
    ),
    "transformers": ExportFormat(
        _lazy("transformers_format:write"),
        _lazy("transformers_format:load"),
        packages=("transformers",),
        other_files=r"(preprocessor_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    ),
    "pt2": ExportFormat(*_GRAPHS),
    "stablehlo": ExportFormat(*_GRAPHS, packages=("jaxlib",), writing_packages=("torch_xla",)),
    "onnx": ExportFormat(
        _lazy("onnx.writing:write"),
        _lazy("onnx.reading:load"),
        packages=("onnxruntime",),
        writing_packages=("onnx", "onnxscript"),
    ),
    "litert": ExportFormat(
        _lazy("litert.writing:write"),
        _lazy("litert.writing:load"),
        packages=("ai_edge_litert",),
        supports=lambda model: model.backbone_library == "torchvision" and model.inputs.channels == 3,
        takes_batches=False,
        other_files=rf"runner/({_RUNNER})\.py|\w+_edgetpu\.(tflite|log)",
    ),
}

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[tuple(FORMATS)]


def require_packages(name: str, *, to_write: bool) -> None:
    if name == "pt2" and (found := version("torch")).startswith("2.8."):
        raise InputError(
            f"The format pt2 needs torch 2.9 or later, and this is {found}, which stores the weights as a pickle that "
            "could run code. Upgrade torch, or use --format onnx or torchvision."
        )
    record = FORMATS[name]
    require_extra(name, f"The format {name}", *record.packages, *(record.writing_packages if to_write else ()))
