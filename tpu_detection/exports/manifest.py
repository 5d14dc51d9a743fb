"""Read and write export.json, which says what an export takes and gives. docs/export.md explains each key."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic

from tpu_detection.config import DataConfig, ModelConfig, Task
from tpu_detection.core.canvas import Size
from tpu_detection.core.records import KeypointSchema
from tpu_detection.core.scale import Scale
from tpu_detection.core.specs import InputSpec, Resampling
from tpu_detection.core.thresholds import Thresholds
from tpu_detection.errors import InputError
from tpu_detection.exports.formats import FormatName
from tpu_detection.models.detector import Detector
from tpu_detection.storage.location import Location
from tpu_detection.storage.versioned_json import read_versioned

MANIFEST = "export.json"
_FileName = Annotated[str, pydantic.Field(pattern=r"^\w[\w.]*$")]


class TensorSpec(pydantic.BaseModel):
    name: str
    dtype: str
    shape: tuple[int | str, ...]
    meaning: str


class ModelFile(pydantic.BaseModel):
    file: _FileName
    stage: str = "detector"
    canvas: Size | None
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


class AnySizeFile(pydantic.BaseModel):
    """A model file that resizes and pads an image by itself. It is not in `files`, whose readers expect a canvas."""

    file: _FileName
    runner: _FileName
    canvases: list[Size]
    """An image is padded to the first of them that holds it."""
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


class Preprocessing(pydantic.BaseModel):
    color: Literal["RGB", "grey", "bands"] = "RGB"
    tile: int | None = None
    """Before resizing, cut a larger image into tiles of this side."""
    min_size: int = pydantic.Field(gt=0)
    max_size: int = pydantic.Field(gt=0)
    fixed_size: Size | None = None
    resize: str = ""
    resampling: Resampling = Resampling()
    pad: str = "at the bottom and right, to the smallest canvas that holds the image"
    mean: tuple[float, ...]
    std: tuple[float, ...]
    normalized_by: Literal["model", "runner"]


class ExportManifest(pydantic.BaseModel):
    """What export.json holds. Unknown keys are ignored, so adding one needs no new version."""

    version: int = 1
    format: FormatName
    task: Task
    classes: tuple[str, ...] = pydantic.Field(min_length=1)
    keypoints: KeypointSchema | None
    canvases: list[Size] = pydantic.Field(min_length=1)
    preprocessing: Preprocessing
    score_threshold: float
    thresholds: Thresholds | None = None
    """The thresholds with the best F1 on the run's validation images, if the checkpoint has them."""
    max_detections: int
    files: list[ModelFile] = []
    any_size: AnySizeFile | None = None
    architecture: dict[str, Any] | None = None
    host: dict[str, Any] | None = None
    edge_tpu: list[dict[str, Any]] | None = None
    data: DataConfig
    scale: Scale | None = None
    verification: dict[str, Any] = {}

    @property
    def inputs(self) -> InputSpec:
        own = self.preprocessing
        return InputSpec(
            own.min_size, own.max_size, own.fixed_size, mean=own.mean, std=own.std, resampling=own.resampling
        )

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(self.model_dump(mode="json"), indent=1) + "\n")


class ExportJob(NamedTuple):
    """What a format's `write` is given. It fills `folder`, and adds the files that it wrote to `manifest`."""

    model: Detector
    settings: ModelConfig
    manifest: ExportManifest
    folder: Path
    images: Iterable[np.ndarray]
    """Samples to calibrate on. Each is read only when it is asked for."""
    predict_canvases: list[Size]
    """The canvases that `predict` gives the checkpoint, in the order in which an image tries them."""


def read_export_manifest(folder: Path | Location) -> ExportManifest:
    file = Location.of(folder) / MANIFEST
    return read_versioned(file, ExportManifest, lambda fault: InputError(f"{fault} Export the model again."))
