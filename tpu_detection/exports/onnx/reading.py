"""Run an `onnx` export in ONNX Runtime."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from tpu_detection.core import rle
from tpu_detection.core.records import Detection, Rle
from tpu_detection.data.pixels.bands import Pixels, to_array, to_bytes
from tpu_detection.exports.graph import INPUTS, Graph, load_graphs
from tpu_detection.exports.manifest import ExportManifest
from tpu_detection.exports.onnx.detect import Detector

_MASK_BYTES = 2**29
"""The most that the masks of one call may take. A large photograph with many detections needs several calls."""


def load(folder: Path, manifest: ExportManifest, threshold: float) -> Callable[..., Any]:
    """Load the file for any size, through the runner. An export without one runs its files for fixed canvases."""
    if manifest.any_size is None:
        return load_graphs(folder, manifest, threshold, _open_fixed)
    return partial(_detect, Detector(folder / manifest.any_size.file, threads=torch.get_num_threads()), threshold)


def _detect(detector: Detector, threshold: float, image: Pixels) -> list[Detection]:
    pixels = to_bytes(to_array(image, detector.channels))
    height, width, _ = pixels.shape
    masks: list[Rle] = []
    while True:
        found = detector.run(pixels, threshold, (len(masks), len(masks) + max(_MASK_BYTES // (height * width), 1)))
        for crop in map(rle.MaskCrop.of, found.pop("masks", ())):
            masks.append(rle.from_crop(crop.pixels, crop.left, crop.top, height, width))
        if detector.task != "mask" or len(masks) >= len(found["scores"]):
            break
    rows = zip(found["labels"].tolist(), found["boxes"].tolist(), found["scores"].tolist(), strict=True)
    keypoints = found["keypoints"].astype(float) if "keypoints" in found else None
    return [
        Detection(label, tuple(box), score, masks[i] if masks else None, None if keypoints is None else keypoints[i])
        for i, (label, box, score) in enumerate(rows)
    ]


def _open_fixed(path: Path) -> Graph:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: each.numpy() for name, each in zip(INPUTS, inputs, strict=True)}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return run
