"""Write a `litert` export: calibrate the stages, quantize them and measure the error. Load one, too."""

import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from tpu_detection.core import rle
from tpu_detection.core.canvas import Size
from tpu_detection.core.records import Detection
from tpu_detection.data.pixels.bands import Pixels, to_array, to_picture
from tpu_detection.errors import InputError
from tpu_detection.exports import runner
from tpu_detection.exports.litert import flatbuffer, splitting
from tpu_detection.exports.litert.calibration import FloatStage, ranges
from tpu_detection.exports.litert.network import Layer, Network
from tpu_detection.exports.manifest import ExportJob, ExportManifest, ModelFile, TensorSpec
from tpu_detection.exports.runner.detector import Pipeline
from tpu_detection.exports.runner.stages import LiteStage
from tpu_detection.models.rcnn.staged import StagedRcnn

_LEAST_SCORE = 0.05
"""Calibrate the last head on detections above this, which are those that it will see."""

_MOST_STAGE_ERROR = 0.5


def write(job: ExportJob) -> Callable[[Pixels], list[Detection]]:
    """Write the int8 stages and the runner. Return a function that detects with the same stages in float."""
    model, manifest, folder = StagedRcnn(job.model), job.manifest, job.folder
    backbones = {canvas: splitting.backbone_stage(model, canvas) for canvas in manifest.canvases}
    files = [(_describe("backbone", canvas, each), each) for canvas, each in backbones.items()]
    files += [(_describe(name, None, each), each) for name, each in splitting.head_stages(model).items()]
    manifest.files = [file for file, _ in files]
    manifest.host = splitting.host_settings(model, backbones[manifest.canvases[0]])
    stages = {file.file: FloatStage(network) for file, network in files}
    in_float = Pipeline(manifest.model_dump(mode="json"), stages.__getitem__)
    _calibrate(in_float, [stages[file.file] for file in manifest.files if file.canvas is None], job.images)

    for name in dict.fromkeys(file.stage for file in manifest.files):
        copies = {file.file: stages[file.file] for file in manifest.files if file.stage == name}
        for (file, stage), own in zip(copies.items(), ranges(list(copies.values())), strict=True):
            (folder / file).write_bytes(flatbuffer.serialize(stage.network, own))
    shutil.copytree(Path(runner.__file__).parent, folder / "runner", ignore=shutil.ignore_patterns("__pycache__"))

    errors = {file: _error(stage, folder / file) for file, stage in stages.items() if stage.samples}
    if not errors[worst := max(errors, key=errors.__getitem__)] <= _MOST_STAGE_ERROR:
        raise InputError(
            f"In int8, {worst} is {errors[worst]:.0%} off, so the export was not kept. Give --data like the images "
            "that the model trained on, or use a ResNet backbone."
        )
    manifest.verification = {"stage_errors": errors}
    return partial(_detect, in_float, 0.0)


def load(folder: Path, manifest: ExportManifest, threshold: float) -> Callable[[Pixels], list[Detection]]:
    return partial(_detect, runner.Detector(folder, edge_tpu=False), threshold)


def _calibrate(pipeline: Pipeline, heads: list[FloatStage], images: Iterable[Pixels]) -> None:
    for image in images:
        pipeline.detect(to_picture(image), _LEAST_SCORE if all(head.samples for head in heads) else 0.0)
    if not all(head.samples for head in heads):
        raise InputError("The model proposes nothing on these images. Give --data like those that it trained on.")


def _detect(pipeline: Pipeline, threshold: float, pixels: Pixels) -> list[Detection]:
    pipeline.tile = None  # The caller has cut the tiles, or was told not to.
    image = to_picture(to_array(pixels, 3))
    return [
        Detection(
            each.label,
            (each.box[0], each.box[1], each.box[2], each.box[3]),
            each.score,
            None if each.mask is None else rle.from_pixels(runner.paste_mask(each.mask, each.box, *image.size[::-1])),
            each.keypoints,
        )
        for each in pipeline.detect(image, threshold)
    ]


def _error(stage: FloatStage, file: Path) -> float:
    """Return the largest relative error among the file's outputs, as the interpreter computes them."""
    written = LiteStage(file, None, None)
    pairs = [zip(written(values), expected, strict=True) for values, expected in stage.samples]
    squares = np.sum([[(_energy(a.real() - b.values), _energy(b.values)) for a, b in each] for each in pairs], 0)
    return float(np.sqrt(squares[:, 0] / np.maximum(squares[:, 1], 1e-12)).max())


def _energy(values: np.ndarray) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def _describe(stage: str, canvas: Size | None, network: Network) -> ModelFile:
    def spec(name: str, layer: Layer, meaning: str) -> TensorSpec:
        batch, channels, height, width = layer.shape
        return TensorSpec(name=name, dtype="int8", shape=(batch, height, width, channels), meaning=meaning)

    source = "normalized RGB, padded with 0" if canvas else "pooled RoIs, channels last"
    outputs = [
        spec(flatbuffer.output_name(number, name), layer, "channels last; the scale and zero point are in the file")
        for number, (name, layer) in enumerate(network.outputs.items())
    ]
    name = f"{stage}_{canvas[0]}x{canvas[1]}.tflite" if canvas else f"{stage}.tflite"
    return ModelFile(
        file=name, stage=stage, canvas=canvas, inputs=[spec("input", network.layers[0], source)], outputs=outputs
    )
