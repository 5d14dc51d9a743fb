"""Turn a path or a torch Dataset into training and validation splits that suit the model."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tpu_detection.config import Config, DataConfig, Task
from tpu_detection.core.records import KeypointSchema, Record, Split
from tpu_detection.data.dataset import DataSet, read_dataset
from tpu_detection.data.digests import digest_of_labels
from tpu_detection.data.loading.examples import Example, load_example, training_objects
from tpu_detection.data.loading.torch_dataset import TorchDataset, fetch
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.saved_split import SavedSplit
from tpu_detection.data.splits import train_val
from tpu_detection.errors import InputError

logger = logging.getLogger(__name__)

_SHOWN_PROBLEMS = 10
_MOST_UNNAMED_CLASSES = 10_000


@dataclass(frozen=True)
class TrainingData:
    task: Task
    train: Split
    val: Split
    read: Callable[[Record], Example]
    """Reads one of the training records. It is sent to the loader's workers."""
    datasets: Sequence[TorchDataset] = ()
    """Where the data came from, unless from files. Their transforms may change sizes and boxes at every read."""

    @property
    def keypoints(self) -> KeypointSchema | None:
        return self.train.keypoints if self.task == "keypoint" else None

    @cached_property
    def saved_split(self) -> SavedSplit:
        return SavedSplit.of(self.train, self.val)

    @cached_property
    def digest(self) -> str:
        """Of the image names, classes, sizes and boxes. It stays the same when the data set moves."""
        digest = hashlib.sha256(ascii((self.saved_split, self.train.classes)).encode())
        for record in () if self.datasets else self.train.records + self.val.records:
            rows = [(each.label, *each.box) for each in record.annotations]
            digest.update(np.array([(record.height, record.width, 0, 0, 0), *rows], np.float32).tobytes())
        return digest.hexdigest()

    @cached_property
    def content_digest(self) -> str:
        """Of what `digest` leaves out: masks, keypoints, crowds, and all that a Dataset holds."""
        heads = {"masks": self.task == "mask", "keypoints": self.task == "keypoint"}
        parts = [digest for dataset in self.datasets for digest in dataset.digests.values()]
        parts = parts or [digest_of_labels(split, **heads) for split in (self.train, self.val)]
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def matches(self, digest: str, content_digest: str) -> bool:
        """Whether a run with those digests had this data. The first release stored no `content_digest`."""
        if digest != self.digest or content_digest in ("", self.content_digest):
            return digest == self.digest
        if all(dataset.repeats() for dataset in self.datasets):
            return False
        logger.warning(
            "The Dataset gives other items at each read, so a change to it since the last run goes unnoticed."
        )
        return True

    @property
    def most_objects(self) -> int:
        return max(len(training_objects(record)) for record in self.train.records)


def stored_options(options: ReadOptions | None) -> dict[str, Any]:
    """The reading options that are switched on, as keys of a config's `data` section."""
    given = asdict(options or ReadOptions())
    return {key: value for key, value in given.items() if value and key in DataConfig.model_fields}


def read_options(settings: DataConfig, keypoints: bool | None) -> ReadOptions:
    return ReadOptions(keypoints=keypoints, **settings.model_dump(include=set(asdict(ReadOptions()))))


def read_and_warn(path: str | os.PathLike[str], options: ReadOptions) -> DataSet:
    dataset = read_dataset(os.fspath(path), options=options)
    for problem in dataset.problems[:_SHOWN_PROBLEMS]:
        logger.warning("%s", problem)
    if len(dataset.problems) > _SHOWN_PROBLEMS:
        logger.warning("`tpu-detection check-data` lists %d more.", len(dataset.problems) - _SHOWN_PROBLEMS)
    return dataset


def from_files(path: str | os.PathLike[str], config: Config | None, options: ReadOptions | None) -> TrainingData:
    settings = (config.data if config else DataConfig()).model_copy(update=stored_options(options))
    wants_keypoints = options.keypoints if options else None
    if config:
        if wants_keypoints and config.model.task != "keypoint":
            raise InputError(f"{config.model.name} has no keypoint head. Use a keypointrcnn, or drop --keypoints.")
        wants_keypoints = config.model.task == "keypoint"
    dataset = read_and_warn(path, read_options(settings, wants_keypoints))
    task = config.model.task if config else _richest_task(dataset.has_masks, dataset.has_keypoints)
    if task == "mask" and not dataset.has_masks:
        raise InputError(
            f"A Mask R-CNN needs a mask for every object, and some in {path} have only a box. Train a "
            "fasterrcnn model, or fill the boxes with --boxes-as-masks."
        )
    train, val = _split(dataset, settings)
    if settings.min_visible_keypoints:
        train = _with_visible_keypoints(train, settings.min_visible_keypoints, path)
    num_keypoints = len(train.keypoints.names) if task == "keypoint" and train.keypoints else None
    channels = config.model.inputs.channels if config else 3
    read = partial(load_example, masks=task == "mask", num_keypoints=num_keypoints, channels=channels)
    return TrainingData(task, train, val, read)


def from_datasets(
    data: Any, val_data: Any | None, config: Config | None, classes: Sequence[str] | None, scratch: Path
) -> TrainingData:
    """Reads every item once, to check it and to size the slots. Validation images are saved in `scratch`."""
    target = fetch(data, 0, "data")[1]
    task = config.model.task if config else _richest_task("masks" in target, "keypoints" in target)
    schema = _keypoint_schema(data) if task == "keypoint" else None
    num_classes = len(classes) + 1 if classes else config.model.num_classes if config else None

    def checked(dataset: Any, name: str) -> TorchDataset:
        fetch(dataset, 0, name)
        return TorchDataset(
            dataset,
            name,
            num_classes=num_classes or _MOST_UNNAMED_CLASSES,
            masks=task == "mask",
            num_keypoints=len(schema.names) if schema else None,
            channels=config.model.inputs.channels if config else 3,
        )

    source = checked(data, "data")
    train = Split(tuple(source.outline(index, scratch) for index in _progress(range(len(data)))), (), (), schema)
    if not any(map(training_objects, train.records)):
        raise InputError("No item of the Dataset has an object. Check the boxes and `iscrowd` that it returns.")
    if val_data is None:
        whole = DataSet(Path("data"), None, {"all": train}, (), task == "mask", schema is not None)
        train, held_out = _split(whole, config.data if config else DataConfig())
        val_source, val_indices = source, [int(record.image_id) for record in held_out.records]
    else:
        val_source, val_indices = checked(val_data, "val_data"), list(range(len(val_data)))
    val_records = tuple(val_source.freeze(index, scratch) for index in _progress(val_indices))

    labels = range(1, num_classes or 1 + max(_labels(train.records + val_records)))
    train = replace(train, classes=tuple(classes or map(str, labels)), category_ids=tuple(labels))
    val = replace(train, records=val_records)
    sources = list(dict.fromkeys([source, val_source]))
    return TrainingData(task, train, val, source.example, sources)


def check_class_names(classes: Sequence[str] | None) -> None:
    if classes is None:
        return
    if isinstance(classes, str) or not classes or not all(isinstance(name, str) for name in classes):
        raise InputError(f"classes is {classes!r}. Give a list with the names of labels 1, 2 and so on.")
    if classes[0].strip("_").lower() == "background":
        raise InputError(f"classes starts with {classes[0]!r}. Leave it out: classes[0] names label 1.")


def _richest_task(has_masks: bool, has_keypoints: bool) -> Task:
    return "keypoint" if has_keypoints else "mask" if has_masks else "box"


def _split(dataset: DataSet, settings: DataConfig) -> tuple[Split, Split]:
    return train_val(
        dataset, val_every=settings.val_every, val_fraction=settings.val_fraction, seed=settings.split_seed
    )


def _with_visible_keypoints(split: Split, least: int, path: str | os.PathLike[str]) -> Split:
    def visible(record: Record) -> int:
        return sum(int((each.keypoints[:, 2] > 0).sum()) for each in record.annotations if each.keypoints is not None)

    records = tuple(record for record in split.records if visible(record) >= least)
    if not records:
        raise InputError(
            f"No training image of {path} has {least} visible keypoints. Lower data.min_visible_keypoints."
        )
    logger.info("%d of %d training images have %d or more visible keypoints.", len(records), len(split.records), least)
    return replace(split, records=records)


def _keypoint_schema(data: Any) -> KeypointSchema:
    for index in range(len(data)):
        if len(keypoints := fetch(data, index, "data")[1].get("keypoints", ())):
            logger.warning("A Dataset does not say which keypoints mirror each other, so flips are off.")
            return KeypointSchema(tuple(str(number) for number in range(1, len(keypoints[0]) + 1)))
    raise InputError("No item of the Dataset has `keypoints`. Return them as [objects, keypoints, 3].")


def _labels(records: Iterable[Record]) -> Iterable[int]:
    return (each.label for record in records for each in record.annotations)


def _progress(indices: Sequence[int]) -> Iterable[int]:
    return tqdm(indices, "Checking the Dataset", unit="image", leave=False, delay=2)
