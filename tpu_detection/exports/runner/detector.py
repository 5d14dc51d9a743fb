"""Run the stages, with proposals, RoIAlign and NMS between them."""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .boxes import decode, propose, sigmoid, suppress
from .heads import interleave, locate_keypoints
from .sampling import resize, roi_align
from .stages import LiteStage, Quantized, Stage, edge_tpu_delegate

_VERSION = 1


class Found(NamedTuple):
    name: str
    label: int
    score: float
    box: tuple[float, ...]
    """x1, y1, x2, y2 in the image."""
    mask: np.ndarray | None
    """Probabilities, stretched over the box. `paste_mask` turns them into pixels."""
    keypoints: np.ndarray | None
    """[K, 3] of x, y and score."""


class Pipeline:
    """This detects with the stages that `open_stage` returns for the files in the manifest."""

    def __init__(self, manifest: dict[str, Any], open_stage: Callable[[str], Stage]) -> None:
        self.manifest, self._host = manifest, manifest["host"]
        self.tile: int | None = manifest["data"].get("tile")
        """The side of the tiles that the model was trained on. A larger image is refused, unless this is None."""
        self._backbones = {tuple(f["canvas"]): open_stage(f["file"]) for f in manifest["files"] if f["canvas"]}
        self._heads = {f["stage"]: open_stage(f["file"]) for f in manifest["files"] if not f["canvas"]}

    def detect(self, image: Image.Image, score_threshold: float | None = None) -> list[Found]:
        """Return the detections, best first. The threshold defaults to the model's own."""
        if self.tile and max(image.size) > self.tile:
            raise ValueError(
                f"The image is {image.width}x{image.height}, but the model was trained on tiles of {self.tile} pixels, "
                "and would see its objects too small. Pass it tiles of that size, or use `tpu-detection predict`, "
                "which cuts and joins them. To take the image whole, set detector.tile = None, or pass --whole."
            )
        pixels, size = self._preprocess(image)
        canvas = (pixels.shape[1], pixels.shape[2])
        outputs, levels = self._backbones[canvas](pixels), len(self._host["proposals"]["anchors"])
        logits, deltas, features = outputs[:levels], outputs[levels : 2 * levels], outputs[2 * levels :]
        proposals = propose(logits, deltas, self._host["proposals"], canvas, size)
        threshold = self.manifest["score_threshold"] if score_threshold is None else score_threshold
        boxes, scores, labels = self._classify(features, proposals, size, threshold)

        zoom = np.array([image.width / size[1], image.height / size[0]])
        found = []
        for box, score, label in zip(boxes, scores.tolist(), labels.tolist(), strict=True):
            mask = keypoints = None
            if "mask_head" in self._heads:
                mask = sigmoid(self._maps("mask_head", features, box)[:, :, label])
            if "keypoint_head" in self._heads:
                maps = self._maps("keypoint_head", features, box)
                keypoints = locate_keypoints(resize(maps, (2 * len(maps),) * 2), box) * [*zoom, 1]
            name, corners = self.manifest["classes"][label - 1], tuple((box * np.tile(zoom, 2)).tolist())
            found.append(Found(name, label, score, corners, mask, keypoints))
        return found

    def _preprocess(self, image: Image.Image) -> tuple[np.ndarray, tuple[int, int]]:
        settings = self.manifest["preprocessing"]
        scale = min(settings["min_size"] / min(image.size), settings["max_size"] / max(image.size))
        # An image that fits no canvas is shrunk to the one that suits it best.
        room = max(min(height / image.height, width / image.width) for height, width in self._backbones)
        for factor in (scale, room):
            size = max(math.floor(image.height * factor), 1), max(math.floor(image.width * factor), 1)
            if fitting := [canvas for canvas in self._backbones if canvas[0] >= size[0] and canvas[1] >= size[1]]:
                break
        mean, std = (np.array(settings[key], np.float32) * 255 for key in ("mean", "std"))
        pixels = np.zeros((1, *min(fitting, key=math.prod), 3), np.float32)
        pixels[0, : size[0], : size[1]] = (resize(self._rgb(image), size) - mean) / std
        return pixels, size

    def _rgb(self, image: Image.Image) -> np.ndarray:
        """Convert to RGB, scaling grey images of over 8 bits as in training. Pillow's conversion would clip them."""
        if image.mode[0] not in "IF":
            return np.asarray(image.convert("RGB"))
        kind, white = ("float", 1) if image.mode == "F" else ("integer", 65535)
        low, high = (self.manifest["data"].get("pixel_range") or {}).get(kind, [(0, white)])[0]
        grey = np.nan_to_num((np.asarray(image, np.float32).clip(low, high) - low) / (high - low))
        return (255 * grey).round().astype(np.uint8)[:, :, None].repeat(3, 2)

    def _classify(
        self, features: list[Quantized], proposals: np.ndarray, size: tuple[int, int], threshold: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if not len(proposals):
            return proposals, np.zeros(0), np.zeros(0, int)
        head, settings = self._heads["box_head"], self._host["box_head"]
        at_once = math.prod(head.shape) // (settings["side"] ** 2 * features[0].values.shape[3])
        filled = np.resize(proposals, (math.ceil(len(proposals) / at_once), at_once, 4))
        calls = [head(roi_align(features, rois, settings).reshape(head.shape)) for rois in filled]
        logits, deltas = (
            np.concatenate([call[output].real().reshape(at_once, -1) for call in calls])[: len(proposals)]
            for output in range(2)
        )
        odds = np.exp(logits - logits.max(1, keepdims=True))
        probabilities = (odds / odds.sum(1, keepdims=True))[:, 1:].T
        classes, rois = np.nonzero(probabilities > threshold)
        scores, labels = probabilities[classes, rois], classes + 1
        boxes = decode(
            deltas.reshape(len(deltas), -1, 4)[rois, labels], proposals[rois], self._host["detections"], size
        )
        best = suppress(boxes, scores, labels, self._host["detections"])
        return boxes[best], scores[best], labels[best]

    def _maps(self, head: str, features: list[Quantized], box: np.ndarray) -> np.ndarray:
        (corners,) = self._heads[head](roi_align(features, box[None], self._host[head]))
        return interleave(corners.real(), self._host[head]["side"])


class Detector(Pipeline):
    """This runs an export, on an Edge TPU if there is one and the stages were compiled for it. See `uses_edge_tpu`.

    folder: the export, by default the one that holds this copy of the runner.
    edge_tpu: False never loads Coral's library, which crashes interpreters that are newer than it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = Path(__file__).parents[1],
        threads: int | None = None,
        *,
        edge_tpu: bool = True,
    ) -> None:
        manifest = json.loads(Path(folder, "export.json").read_bytes())
        if (manifest["format"], manifest["version"]) != ("litert", _VERSION):
            raise ValueError(
                f"{folder} is not a litert export of version {_VERSION}. Use the runner that came with it."
            )
        plain = {each["file"]: Path(folder, each["file"]) for each in manifest["files"]}
        compiled = {name: path.with_name(f"{path.stem}_edgetpu.tflite") for name, path in plain.items()}
        delegate = edge_tpu_delegate() if edge_tpu and all(path.exists() for path in compiled.values()) else None
        self.uses_edge_tpu = delegate is not None
        super().__init__(manifest, lambda name: LiteStage((compiled if delegate else plain)[name], threads, delegate))
