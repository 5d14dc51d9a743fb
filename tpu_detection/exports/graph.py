"""Wrap the whole detector as a function of two tensors, which is what the file of a fixed canvas holds."""

import importlib
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tpu_detection.core.canvas import Size
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.exports.manifest import ExportJob, ExportManifest, ModelFile, TensorSpec
from tpu_detection.models.common.detections import detect_objects
from tpu_detection.models.detector import Detector
from tpu_detection.ops.replacing import Replacing

logger = logging.getLogger(__name__)

Graph = Callable[[Tensor, Tensor], Sequence[Tensor]]
"""A loaded export of one canvas."""

_MEANINGS = {
    "pixels": "in 0..1, resized and padded",
    "sizes": "the image's height and width before padding",
    "boxes": "x1, y1, x2, y2 in the resized image",
    "scores": "best first, with no threshold applied; 0 in an empty slot",
    "labels": "1 is the first of the classes",
    "masks": "probabilities, stretched over the box",
    "mask_windows": "x1, y1, x2, y2 of what each mask covers, in the resized image",
    "keypoints": "a heatmap of logits for each keypoint, stretched over the box",
}
_WINDOW_MASKS = "logits, stretched bilinearly over mask_windows and not cropped to the box; above 0 is inside"
INPUTS = ("pixels", "sizes")


class WholeDetector(nn.Module):
    """This takes one image, and returns a fixed number of detections.

    replacements: other implementations of torch functions, for a format that lacks them.
    """

    def __init__(self, model: Detector, replacements: Mapping[Any, Callable[..., Any]] | None = None) -> None:
        super().__init__()
        self.model, self._replacements = model, replacements or {}
        self.eval()

    def forward(self, pixels: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        with Replacing(self._replacements):
            found = detect_objects(self.model, ImageBatch(pixels, sizes))
        return tuple(getattr(found, name) for name in output_names(self.model))


def output_names(model: Detector) -> list[str]:
    own = model.outputs
    extras = {"masks": own.masks, "mask_windows": own.mask_windows, "keypoints": own.num_keypoints is not None}
    return ["boxes", "scores", "labels", *(name for name, is_given in extras.items() if is_given)]


def example_inputs(model: Detector, canvas: Size) -> tuple[Tensor, Tensor]:
    return torch.zeros(1, model.inputs.channels, *canvas), torch.tensor([canvas], dtype=torch.int32)


def describe_file(model: Detector, canvas: Size, suffix: str) -> ModelFile:
    detector, inputs = WholeDetector(model), example_inputs(model, canvas)
    with torch.no_grad():
        outputs = detector(*inputs)
    meanings = _MEANINGS | ({"masks": _WINDOW_MASKS} if model.outputs.mask_windows else {})

    def specs(names: Sequence[str], tensors: Sequence[Tensor]) -> list[TensorSpec]:
        return [
            TensorSpec(
                name=name, dtype=str(each.dtype).removeprefix("torch."), shape=each.shape, meaning=meanings[name]
            )
            for name, each in zip(names, tensors, strict=True)
        ]

    name = f"detector_{canvas[0]}x{canvas[1]}.{suffix}"
    return ModelFile(
        file=name, canvas=canvas, inputs=specs(INPUTS, inputs), outputs=specs(output_names(model), outputs)
    )


def write_graphs(job: ExportJob) -> None:
    """Write a file for each canvas, through the module that has the format's name."""
    writer = importlib.import_module(f"{__package__}.{job.manifest.format}")
    job.manifest.files = [describe_file(job.model, canvas, writer.SUFFIX) for canvas in job.manifest.canvases]
    for file in job.manifest.files:
        logger.info("Writing %s.", file.file)
        writer.write(job.model, file.canvas, job.folder / file.file)


def load_graphs(
    folder: Path, manifest: ExportManifest, threshold: float, load: Callable[[Path], Graph] | None = None
) -> Callable[[ImageBatch], Instances]:
    """Load each canvas's file with `load`, or else through the module that has the format's name."""
    load = load or importlib.import_module(f"{__package__}.{manifest.format}").load
    graphs = {each.canvas: (each, load(folder / each.file)) for each in manifest.files}

    def step(images: ImageBatch) -> Instances:
        file, graph = graphs[images.pixels.shape[2], images.pixels.shape[3]]
        fields = {spec.name: each for spec, each in zip(file.outputs, graph(*images), strict=True)}
        return Instances(valid=fields["scores"] > threshold, **fields)

    return step
