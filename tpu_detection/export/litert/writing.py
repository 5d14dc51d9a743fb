"""Write a `litert` export: calibrate the stages, quantize them, and measure what that cost."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from tpu_detection.core.canvas import Size
from tpu_detection.errors import InputError
from tpu_detection.export import runner
from tpu_detection.export.litert import flatbuffer, splitting
from tpu_detection.export.litert.calibration import FloatStage, ranges
from tpu_detection.export.litert.network import Layer, Network
from tpu_detection.export.manifest import ExportManifest, ModelFile, TensorSpec
from tpu_detection.export.runner.detector import Pipeline
from tpu_detection.export.runner.stages import LiteStage
from tpu_detection.models.detector import Detector
from tpu_detection.models.rcnn.staged import StagedRcnn

_LEAST_SCORE = 0.05
"""Calibrate the last head on detections above this, which are those that it will see."""


class Stages:
    """A detector's stages, in float until `write`. It completes the manifest."""

    def __init__(self, detector: Detector, manifest: ExportManifest) -> None:
        model = StagedRcnn(detector)
        backbones = {canvas: splitting.backbone_stage(model, canvas) for canvas in manifest.canvases}
        files = [(_describe("backbone", canvas, each), each) for canvas, each in backbones.items()]
        files += [(_describe(name, None, each), each) for name, each in splitting.head_stages(model).items()]
        manifest.files = self._files = [file for file, _ in files]
        manifest.host = splitting.host_settings(model, backbones[manifest.canvases[0]])
        self._stages = {file.file: FloatStage(network) for file, network in files}
        self.in_float = Pipeline(manifest.model_dump(mode="json"), self._stages.__getitem__)

    def calibrate(self, images: Iterable[Image.Image]) -> None:
        heads = [self._stages[file.file] for file in self._files if file.canvas is None]
        for image in images:
            self.in_float.detect(image, _LEAST_SCORE if all(head.samples for head in heads) else 0.0)
        if not all(head.samples for head in heads):
            raise InputError("The model proposes nothing on these images. Give --data like those that it trained on.")

    def write(self, folder: Path) -> None:
        for name in dict.fromkeys(file.stage for file in self._files):
            twins = {file.file: self._stages[file.file] for file in self._files if file.stage == name}
            for (file, stage), own in zip(twins.items(), ranges(list(twins.values())), strict=True):
                (folder / file).write_bytes(flatbuffer.serialize(stage.network, own))
        shutil.copytree(Path(runner.__file__).parent, folder / "runner", ignore=shutil.ignore_patterns("__pycache__"))

    def errors(self, folder: Path) -> dict[str, float]:
        """For each file that has met an image, the largest relative error of one of its outputs in the interpreter."""
        errors = {}
        for file, stage in self._stages.items():
            if stage.samples:
                written = LiteStage(folder / file, None, None)
                pairs = [zip(written(values), expected, strict=True) for values, expected in stage.samples]
                squares = np.sum(
                    [[(_energy(a.real() - b.values), _energy(b.values)) for a, b in each] for each in pairs], 0
                )
                errors[file] = float(np.sqrt(squares[:, 0] / np.maximum(squares[:, 1], 1e-12)).max())
        return errors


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
