"""The `transformers` format: the folder that `save_pretrained` writes for a model and its image processor."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.exports.manifest import ExportJob, ExportManifest
from tpu_detection.models.common.detections import detect_objects
from tpu_detection.models.transformers_folder import read_transformers_folder, write_saved
from tpu_detection.storage.location import Location


def write(job: ExportJob) -> None:
    write_saved(job.model, job.folder)


def load(folder: Path, manifest: ExportManifest, threshold: float) -> Callable[[ImageBatch], Instances]:
    _, model = read_transformers_folder(Location.of(folder), folder)
    model.score_threshold, model.detections_per_img = threshold, manifest.max_detections
    return partial(detect_objects, model.eval())
