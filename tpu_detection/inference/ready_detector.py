"""Give `evaluate` and `predict` one interface to a model, a checkpoint or an export."""

import copy
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from pydantic import ValidationError
from torch import nn

from tpu_detection.config import DataConfig, Task
from tpu_detection.core.records import KeypointSchema
from tpu_detection.core.scale import Scale
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.thresholds import Thresholds
from tpu_detection.core.tiling import check_tile
from tpu_detection.data.identity.history import History
from tpu_detection.data.pixels.images import ImageReader
from tpu_detection.data.reading.remote import local_copy
from tpu_detection.data.splitting.saved_split import SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.exports.manifest import MANIFEST
from tpu_detection.inference.batching import LabelZero, PaddedPredictor, Predicts, photo_canvases
from tpu_detection.inference.enlargement import LimitedEnlargement
from tpu_detection.inference.exported import export_predictor
from tpu_detection.inference.tiles import tiled
from tpu_detection.models.convert import as_detector
from tpu_detection.models.detector import Detector
from tpu_detection.models.limits import keeping_limits, make_room
from tpu_detection.runs import checkpoint
from tpu_detection.runs.checkpoint import Manifest, read_manifest
from tpu_detection.runs.load import restore
from tpu_detection.runs.saved_model import SavedModel, identify, open_saved
from tpu_detection.runtime.batch_layout import inference_batch
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.runtime.hosts import ONE_HOST, Hosts
from tpu_detection.storage.location import Location


@dataclass(frozen=True)
class ReadyDetector:
    task: Task
    classes: Sequence[str]
    keypoints: KeypointSchema | None
    max_detections: int
    inputs: InputSpec
    data: DataConfig
    """How the run read its labels."""
    folder: Location | None
    """Where the run's split.json is."""
    hosts: Hosts
    floor: float
    """It drops the detections that score no higher. A model reads that from its own `score_threshold`."""
    predictor: Callable[[float], Predicts]
    """Makes the predictor, given the floor. That may take long, so call it after all checks."""
    batch_size: int = 1
    """The number of images in a step, on all hosts together."""
    model: Detector | None = None
    """The model itself, or None for an export."""
    scale: Scale | None = None
    has_explicit_range: bool = False
    thresholds: Thresholds | None = None
    """The stored thresholds, by the names in `classes`."""
    is_quantized: bool = False

    def with_pixel_range(self, given: Sequence[float] | None) -> "ReadyDetector":
        """Return a copy that takes `given` as the values of black and white, in place of the run's."""
        if given is None:
            return self
        try:
            ranges = DataConfig.model_validate({"pixel_range": given}).pixel_range
        except ValidationError:
            raise InputError(
                f"The pixel range is {given}. Give the value of black, then a larger one of white."
            ) from None
        return replace(self, data=self.data.model_copy(update={"pixel_range": ranges}), has_explicit_range=True)

    def history(self) -> History:
        if self.model is not None and self.model.trained_images is not None:
            return History.from_dict(self.model.trained_images)
        return self.hosts.on_first(lambda: SavedSplit.read(self.folder).history if self.folder else History())

    def is_early(self) -> bool:
        """True if one of the first two releases began the model's run. They knew images by name."""
        if self.history().name_lengths:
            return True
        return self.hosts.on_first(lambda: self.folder is not None and SavedSplit.read(self.folder).early_rules)

    def tiled_predictor(self, tile: int | None) -> Predicts:
        """Make the predictor. It enlarges tiles of a new size no more than the training images were enlarged."""
        predictor = self.predictor(self.floor)
        if tile and tile != self.data.tile and self.scale:
            predictor = LimitedEnlargement(predictor, self.inputs, self.scale)
        return tiled(predictor, tile)

    @property
    def images(self) -> ImageReader:
        return ImageReader(self.inputs.channels, self.data.pixel_range, checks_depth=not self.has_explicit_range)

    @contextmanager
    def reaching(self, objects: int) -> Iterator[None]:
        """Raise the model's limits, so that a predictor made and run in the block can find that many objects."""
        with keeping_limits(self.model):
            make_room(self.model, objects)
            if (limit := self.model.outputs.max_detections if self.model else self.max_detections) < objects:
                fixed = "Train it on these images with --weights" if self.model else "Score the export's run instead"
                raise InputError(
                    f"An image has {objects} objects, and this model's queries or slots are fixed at {limit}. {fixed}, "
                    f"detect in tiles with --tile, or accept the limit with --max-detections {limit}."
                )
            yield

    def digest(self) -> str:
        """Return a digest that differs between checkpoints or exports."""
        origin = self.folder if self.model is None else self.model.trained_checkpoint
        assert origin is not None
        folder = Location.of(origin)

        def read() -> bytes:
            if checkpoint.MANIFEST in (names := folder.names()):
                return (folder / checkpoint.MANIFEST).read()
            written = [name for name in names if name.endswith((".safetensors", ".bin", "config.json"))]
            changed = max(
                (folder.path / name).stat().st_mtime_ns for name in ([MANIFEST] if MANIFEST in names else written)
            )
            return f"{folder.path.resolve()} {changed}".encode(errors="replace")

        return hashlib.sha256(self.hosts.on_first(read)).hexdigest()

    def tile(self, given: int | None) -> int | None:
        """Return the tile size to use: `given`, or else that of training. 0 turns tiling off."""
        check_tile(given or None)
        return (self.data.tile if given is None else given) or None


def open_detector(
    given: nn.Module | str | os.PathLike[str],
    *,
    device: str | Device | None,
    precision: str | None,
    classes: Sequence[str] | None = None,
    to_predict: bool = False,
) -> ReadyDetector:
    """Open a model for `evaluate`, or for `predict`, which runs one image a chip and needs no class names."""
    if isinstance(given, str | os.PathLike) and identify(Location.of(given))[0] == "export":
        if device not in (None, "cpu") or precision not in (None, "fp32"):
            raise InputError(
                f"{given} is an export, which runs in its own runtime. Leave out --device and --precision."
            )
        return _from_export(open_saved(given), classes)

    opened = device if isinstance(device, Device) else open_device(device, precision, every_chip_for="infer")
    if isinstance(given, str | os.PathLike):
        saved = opened.hosts.on_first(partial(open_saved, given))
        model, config = restore(saved).eval(), saved.config
    else:
        # A static model that shared torchvision's layers would leave them on another device than their model.
        model, config = as_detector(given if isinstance(given, Detector) else copy.deepcopy(given)), None
    opened = opened.at_precision(precision or (config and config.stated_precision) or opened.precision)
    outputs, (folder, run) = model.outputs, opened.hosts.on_first(lambda: _origin(model))
    unnamed = KeypointSchema(("",) * outputs.num_keypoints) if outputs.num_keypoints else None
    batch_size = opened.chips if to_predict else inference_batch(config, opened)
    has_canvases = config.data.canvases if config else model.canvases
    canvases = photo_canvases(model.inputs) if to_predict and not has_canvases else model.canvases
    names = classes or model.class_names[1:]
    label_zero = _label_zero(model, names)
    stored = Thresholds(**model.trained_thresholds) if model.trained_thresholds else None
    labels = range(label_zero != "class", outputs.num_classes or (len(names) or 1) + 1)
    if to_predict and not names and outputs.num_classes:
        names = [str(label) for label in labels]
    return ReadyDetector(
        task=outputs.task,
        classes=_checked_names(names, len(labels)),
        keypoints=(run and run.keypoints) or unnamed,
        max_detections=outputs.max_detections,
        inputs=model.inputs,
        data=run.config.data if run else DataConfig.model_validate(model.trained_data or {}),
        folder=folder,
        hosts=opened.hosts,
        floor=model.score_threshold,
        predictor=lambda _: PaddedPredictor.of(
            model, opened, canvases=canvases, batch_size=batch_size, label_zero=label_zero, chunked=to_predict
        ),
        batch_size=batch_size,
        scale=Scale(*model.trained_scale) if model.trained_scale else None,
        model=model,
        thresholds=_by_names(stored, model.class_names[1:], names),
    )


def _label_zero(model: Detector, names: Sequence[str]) -> LabelZero:
    """Tell what label 0 means. A RetinaNet or FCOS that was trained elsewhere may count its classes from 0."""
    if not model.outputs.predicts_label_zero or model.class_names:
        return "background"
    return "class" if model.outputs.num_classes in (1, len(names)) else "unknown"


def _origin(model: Detector) -> tuple[Location | None, Manifest | None]:
    """Return the folder that the model was loaded from and its checkpoint's manifest, if they still exist."""
    folder = Location.of(model.trained_checkpoint) if model.trained_checkpoint else None
    names = folder.names() if folder else []
    if folder and checkpoint.MANIFEST in names:
        return folder, read_manifest(folder)
    return folder if MANIFEST in names else None, None


def _from_export(saved: SavedModel, classes: Sequence[str] | None) -> ReadyDetector:
    manifest, folder = saved.export, Location.of(local_copy(saved.location.text))
    assert manifest is not None
    return ReadyDetector(
        task=manifest.task,
        classes=_checked_names(classes or saved.classes, len(saved.classes)),
        keypoints=saved.keypoints,
        max_detections=manifest.max_detections,
        inputs=manifest.inputs,
        data=manifest.data,
        folder=folder,
        hosts=ONE_HOST,
        floor=manifest.score_threshold,
        predictor=partial(export_predictor, folder.path, manifest),
        scale=saved.scale,
        thresholds=_by_names(saved.thresholds, saved.classes, classes or saved.classes),
        is_quantized=manifest.format == "litert",
    )


def _by_names(stored: Thresholds | None, trained: Sequence[str], names: Sequence[str]) -> Thresholds | None:
    """Key the thresholds by the names that the user has given the labels. A model with other labels has none."""
    if stored is None or len(trained) != len(names):
        return None
    return Thresholds(stored.overall, dict(zip(names, stored.of_each(trained), strict=True)))


def _checked_names(names: Sequence[str], count: int) -> Sequence[str]:
    if len(names) != count:
        raise InputError(
            f"The model has {count} classes besides the background, and {len(names)} names. "
            "Pass `classes`, the names of labels 1, 2 and so on."
        )
    return names
