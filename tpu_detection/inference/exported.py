"""Predict with an export, in its own runtime."""

import importlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torchvision.transforms.functional import to_tensor

from tpu_detection.core import rle
from tpu_detection.core.canvas import Size, canvases_holding, smallest_canvas
from tpu_detection.core.records import Detection
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.data.pixels.bands import Pixels, to_array, to_picture
from tpu_detection.errors import InputError
from tpu_detection.export.formats import require_packages
from tpu_detection.export.graph import as_instances
from tpu_detection.export.manifest import ExportManifest
from tpu_detection.export.runner import Detector, paste_mask
from tpu_detection.export.runner.detector import Pipeline
from tpu_detection.inference.batching import Key, PaddedPredictor, Predicts
from tpu_detection.inference.step import InferenceStep
from tpu_detection.models.common.building import standalone_module
from tpu_detection.models.detr.saved import read_saved
from tpu_detection.runtime.device import open_device


def export_predictor(folder: Path, manifest: ExportManifest, threshold: float) -> Predicts:
    """The code that an export holds for its users is never run: the package has its own copy."""
    require_packages(manifest.format, to_write=False)
    if missing := [each.file for each in manifest.files if not (folder / each.file).is_file()]:
        raise InputError(f"{folder / missing[0]} is missing. Copy the whole export again.")
    try:
        if manifest.format == "torchvision":
            code = standalone_module((manifest.architecture or {})["name"])
            code.set_score_threshold(model := code.load(folder), threshold)
            model.transform.tile = None  # The caller has cut the tiles, or was told not to.
            return OneAtATime(partial(_stock_detections, model, manifest.inputs.channels))
        if manifest.format == "transformers":
            saved = read_saved(folder, str(folder))[1]
            saved.score_threshold, saved.detections_per_img = threshold, manifest.max_detections
            step = InferenceStep(saved, open_device("cpu", "fp32"))
            return PaddedPredictor(step, partial(export_layout, manifest), channels=manifest.inputs.channels)
        if manifest.format == "litert":
            return runner_predictor(Detector(folder, edge_tpu=False), threshold)
        return _graph_predictor(folder, manifest, threshold)
    except InputError:
        raise
    except Exception as error:  # Each runtime has error classes of its own.
        cause = (str(error).splitlines() or [type(error).__name__])[0][:500]
        raise InputError(f"Cannot load {folder}: {cause}. Copy it again, or export the model anew.") from error


def runner_predictor(pipeline: Pipeline, threshold: float) -> Predicts:
    pipeline.tile = None  # The caller has cut the tiles, or was told not to.

    def detect(pixels: Pixels) -> list[Detection]:
        image = to_picture(to_array(pixels, 3))
        return [
            Detection(
                each.label,
                (each.box[0], each.box[1], each.box[2], each.box[3]),
                each.score,
                None if each.mask is None else rle.from_pixels(paste_mask(each.mask, each.box, *image.size[::-1])),
                each.keypoints,
            )
            for each in pipeline.detect(image, threshold)
        ]

    return OneAtATime(detect)


class OneAtATime:
    def __init__(self, detect: Callable[[Pixels], list[Detection]]) -> None:
        self._detect = detect

    def predict(self, items: Iterable[tuple[Key, Pixels]]) -> Iterator[tuple[Key, list[Detection]]]:
        return ((key, self._detect(image)) for key, image in items)


def _graph_predictor(folder: Path, manifest: ExportManifest, threshold: float) -> PaddedPredictor:
    load = importlib.import_module(f"tpu_detection.export.{manifest.format}").load
    graphs = {each.canvas: (each, load(folder / each.file)) for each in manifest.files}

    def step(images: ImageBatch) -> Instances:
        file, graph = graphs[images.pixels.shape[2], images.pixels.shape[3]]
        with torch.no_grad():
            return as_instances(file, graph(*images), threshold)

    return PaddedPredictor(step, partial(export_layout, manifest), channels=manifest.inputs.channels)


def export_layout(manifest: ExportManifest, original: Size) -> tuple[Size, Size]:
    """An export has no other canvases, so an image that fits none is shrunk to the one that suits it best."""
    size = manifest.inputs.resized(original)
    if not canvases_holding(size, manifest.canvases):
        room = max(min(height / original[0], width / original[1]) for height, width in manifest.canvases)
        size = max(math.floor(original[0] * room), 1), max(math.floor(original[1] * room), 1)
    return size, smallest_canvas([size], manifest.canvases)


def _stock_detections(model: nn.Module, channels: int, image: Pixels) -> list[Detection]:
    with torch.no_grad():
        (found,) = model([to_tensor(to_array(image, channels).copy()).float()])
    if "keypoints" in found:
        found["keypoints"][:, :, 2] = found["keypoints_scores"]
    return [
        Detection(
            int(found["labels"][i]),
            tuple(found["boxes"][i].tolist()),
            float(found["scores"][i]),
            rle.from_pixels(found["masks"][i, 0].numpy() > 0.5) if "masks" in found else None,
            found["keypoints"][i].double().numpy() if "keypoints" in found else None,
        )
        for i in range(len(found["boxes"]))
        if found["labels"][i] > 0
    ]
