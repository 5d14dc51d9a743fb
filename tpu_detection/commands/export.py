"""`tpu-detection export`: write a checkpoint for another runtime, and keep it only if it works there."""

import importlib
import logging
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpu_detection.commands.export_checks import Reference
from tpu_detection.commands.predict_files import find_images
from tpu_detection.core.progress import progress_bar
from tpu_detection.data import training_data
from tpu_detection.data.dataset import survey_dataset
from tpu_detection.data.images import load_image
from tpu_detection.data.saved_split import SPLIT_FILE, SavedSplit, training_records
from tpu_detection.errors import InputError
from tpu_detection.export import torchvision_format
from tpu_detection.export.formats import ExportFormat, require_packages
from tpu_detection.export.graph import describe_file
from tpu_detection.export.manifest import MANIFEST, ExportManifest, Preprocessing
from tpu_detection.inference.exported import export_predictor, runner_predictor
from tpu_detection.models.build import architecture_of, canvases_in_use
from tpu_detection.runs.load import Trained, read_trained

logger = logging.getLogger(__name__)

_CALIBRATION_IMAGES, _CHECKED_IMAGES = 100, 6
_MOST_STAGE_ERROR = 0.5


def run(checkpoint: str, format: ExportFormat, out: Path, *, data: str | None, overwrite: bool) -> None:
    require_packages(format, to_write=True)
    if format == "litert" and data is None:
        raise InputError("int8 is calibrated on images. Give --data: the training set, or a folder of similar images.")
    out = out.expanduser().resolve()
    _check_destination(out, overwrite)
    saved = read_trained(checkpoint)
    paths = [] if data is None else _image_paths(data, saved)
    manifest = _describe(saved, format)
    saved.model.roi_heads.score_thresh = 0.0  # The reader applies it, and so can choose another.
    reference = Reference(saved.model, manifest, [load_image(path) for path in _spread(paths, _CHECKED_IMAGES)])

    with _appearing_whole(out) as folder:
        (folder / SPLIT_FILE).write_text(SavedSplit.read(saved.folder).to_json())
        if format == "litert":
            notes = _export_int8(saved.model, manifest, folder, _spread(paths, _CALIBRATION_IMAGES), reference, out)
        else:
            _write_float(saved, manifest, folder)
            manifest.write(folder)
            logger.info("Running the export beside the checkpoint.")
            manifest.verification, notes = reference.require_same(export_predictor(folder, manifest, 0.0)), []
        manifest.write(folder)
    checked = manifest.verification
    before = "Before quantizing, it" if format == "litert" else "It"
    print(
        f"Wrote {out}. {before} gives {checked['matched']} of the checkpoint's {checked['detections']} detections",
        end="",
    )
    print(f" on {checked['images']} image(s).", *notes, sep="\n")


def _describe(saved: Trained, format: ExportFormat) -> ExportManifest:
    transform, heads = saved.model.transform, saved.model.roi_heads
    return ExportManifest(
        format=format,
        task=saved.config.model.task,
        classes=saved.classes,
        keypoints=saved.keypoints,
        canvases=canvases_in_use(saved.config, saved.model),
        preprocessing=Preprocessing(
            min_size=transform.min_size[-1],
            max_size=transform.max_size,
            mean=transform.image_mean,
            std=transform.image_std,
            normalized_by="runner" if format == "litert" else "model",
        ),
        score_threshold=heads.score_thresh,
        max_detections=heads.detections_per_img,
        data=saved.config.data,
    )


def _write_float(saved: Trained, manifest: ExportManifest, folder: Path) -> None:
    if manifest.format == "torchvision":
        keypoints = len(saved.keypoints.names) if saved.keypoints else None
        manifest.architecture = architecture_of(saved.config.model, len(saved.classes) + 1, keypoints)
        manifest.files = [torchvision_format.write(saved.model, folder)]
        return
    writer = importlib.import_module(f"tpu_detection.export.{manifest.format}")
    manifest.files = [describe_file(saved.model, canvas, writer.SUFFIX) for canvas in manifest.canvases]
    for file in manifest.files:
        logger.info("Writing %s.", file.file)
        writer.write(saved.model, file.canvas, folder / file.file)


def _export_int8(
    model: Any, manifest: ExportManifest, folder: Path, paths: Sequence[Path], reference: Reference, out: Path
) -> list[str]:
    """Returns what to tell the user."""
    from tpu_detection.export.litert import edge_tpu
    from tpu_detection.export.litert.writing import Stages

    stages = Stages(model, manifest)
    stages.calibrate(map(load_image, progress_bar("Calibrating", len(paths), "image", iterable=paths, leave=False)))
    stages.write(folder)
    manifest.write(folder)
    errors = stages.errors(folder)
    if not errors[worst := max(errors, key=errors.__getitem__)] <= _MOST_STAGE_ERROR:
        raise InputError(
            f"In int8, {worst} is {errors[worst]:.0%} off, so the export was not kept. Give --data like the images "
            "that the model trained on, or use a ResNet backbone."
        )
    checked = reference.require_same(runner_predictor(stages.in_float, 0.0))
    checked |= reference.require_similar(export_predictor(folder, manifest, 0.0))
    manifest.verification = checked | {"calibration_images": len(paths), "stage_errors": errors}

    files = [each.file for each in manifest.files]
    manifest.edge_tpu = [edge_tpu.check(folder / file) for file in files]
    notes = [f"In int8 it finds {checked['matched_in_int8']} of the {checked['compared_in_int8']} best ones."]
    if checked["confident_detections"] < checked["compared_in_int8"]:
        notes.append("Few of them are confident, so that says little. Score the export with `evaluate`.")
    notes += edge_tpu.describe(manifest.edge_tpu, backbones=len(manifest.canvases))
    command = f"cd {shlex.quote(str(out))} && {shlex.join(edge_tpu.compile_command(files))}"
    compiled = edge_tpu.compile_stages(folder, files)
    return [*notes, f"For an Edge TPU, install Coral's compiler and run: {command}" if compiled is None else compiled]


def _image_paths(data: str, saved: Trained) -> list[Path]:
    """The run's training images where `data` is a labelled set, and otherwise the images in it."""
    options = training_data.read_options(saved.config.data, saved.config.model.task == "keypoint")
    dataset = survey_dataset(data, replace(options, skip_bad_images=True), "quick")
    if dataset.splits:
        return [record.path for record in training_records(dataset, SavedSplit.read(saved.folder))]
    paths, faults = find_images([dataset.path])
    if not paths:
        raise InputError("\n".join(faults.values()))
    return paths


def _spread(paths: Sequence[Path], most: int) -> list[Path]:
    count = min(most, len(paths))
    return [paths[index * len(paths) // count] for index in range(count)]


def _check_destination(out: Path, overwrite: bool) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        if not (out / MANIFEST).is_file():
            raise InputError(f"{out} exists and is not an export. Give --out a new folder.")
        if not overwrite:
            raise InputError(f"{out} already holds an export. Choose another --out, or replace it with --overwrite.")


@contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
    """A folder that takes the place of `out` once the block has ended without an error."""
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.", suffix=".partial", dir=out.parent))
    try:
        (scratch / "new").mkdir()
        yield scratch / "new"
        if out.exists():
            os.replace(out, scratch / "old")
        os.replace(scratch / "new", out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
