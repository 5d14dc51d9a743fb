"""What `evaluate` and `predict` run: a model, a checkpoint or an export, behind one face."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_detection.config import DataConfig, Task
from tpu_detection.core.records import KeypointSchema
from tpu_detection.core.storage import Location
from tpu_detection.data.remote import local_copy
from tpu_detection.errors import InputError
from tpu_detection.export.manifest import MANIFEST, read_export_manifest
from tpu_detection.inference.exported import export_predictor
from tpu_detection.inference.predictor import Predictor, Predicts
from tpu_detection.runs.load import read_trained
from tpu_detection.runtime.batch_layout import inference_batch
from tpu_detection.runtime.device import open_device
from tpu_detection.runtime.hosts import ONE_HOST, Hosts


@dataclass(frozen=True)
class ReadyDetector:
    task: Task
    classes: Sequence[str]
    keypoints: KeypointSchema | None
    max_detections: int
    data: DataConfig
    """How the run read its labels."""
    folder: Location | None
    """Where the run's split.json is."""
    hosts: Hosts
    predictor: Callable[[], Predicts]
    """Call it once all else has been checked: it may take long."""


def open_detector(
    source: Any,
    *,
    device: str | None,
    precision: str | None,
    classes: Sequence[str] | None = None,
    score_threshold: float | None = None,
    one_image_a_chip: bool = False,
) -> ReadyDetector:
    is_path = isinstance(source, str | os.PathLike)
    if is_path and (folder := _export_folder(Location.of(source))):
        if device not in (None, "cpu") or precision not in (None, "fp32"):
            raise InputError(
                f"{source} is an export, which runs in its own runtime. Leave out --device and --precision."
            )
        return _from_export(folder, classes, score_threshold)

    opened = open_device(device, precision)
    saved = read_trained(source, opened.hosts) if is_path else None
    model, config = (saved.model, saved.config) if saved else (source, None)
    opened = opened.at_precision(precision or (config and config.train.precision) or opened.precision)
    heads = model.roi_heads
    if score_threshold is not None:
        heads.score_thresh = score_threshold
    task: Task = "keypoint" if heads.has_keypoint() else "mask" if heads.has_mask() else "box"
    unnamed = KeypointSchema(("",) * heads.keypoint_predictor.out_channels) if task == "keypoint" else None
    batch_size = opened.chips if one_image_a_chip else inference_batch(config, opened)
    count = heads.box_predictor.cls_score.out_features - 1
    return ReadyDetector(
        task=task,
        classes=_checked_names(classes or getattr(model, "class_names", [])[1:], count),
        keypoints=saved.keypoints if saved else unnamed,
        max_detections=heads.detections_per_img,
        data=config.data if config else DataConfig(),
        folder=saved.folder if saved else None,
        hosts=opened.hosts,
        predictor=lambda: Predictor.of(model, opened, canvases=model.canvases, batch_size=batch_size),
    )


def _export_folder(place: Location) -> Location | None:
    folder = place.parent if place.name == MANIFEST else place
    return Location.of(local_copy(folder.text)) if MANIFEST in folder.names() else None


def _from_export(folder: Location, classes: Sequence[str] | None, score_threshold: float | None) -> ReadyDetector:
    manifest = read_export_manifest(folder.path)
    threshold = manifest.score_threshold if score_threshold is None else score_threshold
    return ReadyDetector(
        task=manifest.task,
        classes=_checked_names(classes or manifest.classes, len(manifest.classes)),
        keypoints=manifest.keypoints,
        max_detections=manifest.max_detections,
        data=manifest.data,
        folder=folder,
        hosts=ONE_HOST,
        predictor=lambda: export_predictor(folder.path, manifest, threshold),
    )


def _checked_names(names: Sequence[str], count: int) -> Sequence[str]:
    if len(names) != count:
        raise InputError(
            f"The model has {count} classes besides the background, and {len(names)} names. "
            "Pass `classes`, the names of labels 1, 2 and so on."
        )
    return names
