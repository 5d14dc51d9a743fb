"""Turn paths or a torch Dataset into training and validation splits that suit the model."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tpu_detection.config import DataConfig, Task
from tpu_detection.core.records import KeypointSchema, Record, Split
from tpu_detection.core.sampling import spread
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.identity.history import History
from tpu_detection.data.loading.examples import load_example, training_objects
from tpu_detection.data.loading.torch_dataset import TorchDataset, fetch, item_pixels, seeded
from tpu_detection.data.options import ReadOptions
from tpu_detection.data.pixels.bands import Pixels, choose_ranges
from tpu_detection.data.pixels.images import SAMPLED_IMAGES, ImageReader, check_depths, sample_images
from tpu_detection.data.reading.early_reading import EARLY_ENCODING, EarlyReading
from tpu_detection.data.reading.merging import Place, as_places, chosen_classes, merge, read_and_warn, review_together
from tpu_detection.data.splitting.holding_out import SplitRule
from tpu_detection.data.splitting.saved_split import SavedSplit
from tpu_detection.data.splitting.splits import labelled_splits, train_val
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError

logger = logging.getLogger(__name__)

_MOST_UNNAMED_CLASSES = 10_000


@dataclass(frozen=True)
class Needs:
    """What the settings ask of the data. None leaves the choice to the data."""

    settings: DataConfig = field(default_factory=DataConfig)
    task: Task | None = None
    channels: int | None = None
    num_classes: int | None = None
    keeps_ranges: bool = False
    """True if `settings.pixel_range` is kept even when it is unset, as in a resumed run."""
    history: History = field(default_factory=History)
    """The history of the initial weights, or of the run that is being resumed."""
    stored: SavedSplit | None = None
    """The split of the run that is being resumed."""

    @property
    def has_early_rules(self) -> bool:
        return self.stored is not None and self.stored.early_rules

    @property
    def split_rule(self) -> SplitRule:
        settings = self.settings
        return SplitRule(
            settings.val_every, settings.val_fraction, settings.split_seed, self.has_early_rules, settings.val_limit
        )


def from_files(data: Place | Sequence[Place], needs: Needs, keypoints: bool | None = None) -> TrainingData:
    """Read and merge data sets. Each is split on its own, so adding one moves no image. See `ReadOptions.keypoints`."""
    settings, places = needs.settings, as_places(data) or []
    if needs.task:
        if keypoints and needs.task != "keypoint":
            raise InputError("The model has no keypoint head. Use a keypointrcnn, or drop --keypoints.")
        keypoints = needs.task == "keypoint"
    options = ReadOptions.of(settings, keypoints)
    if needs.stored and not options.encoding:  # Earlier releases assumed this. The run's digest shows whether it holds.
        options = replace(options, encoding=EARLY_ENCODING)
    options = EarlyReading(**vars(options)) if needs.has_early_rules else options
    datasets = [read_and_warn(place, options) for place in places]
    review_together(datasets := chosen_classes(datasets, settings.classes, needs.has_early_rules))
    boxes_only = [dataset.path for dataset in datasets if not dataset.has_masks]
    task = needs.task or _richest_task(not boxes_only, all(dataset.has_keypoints for dataset in datasets))
    if task == "mask" and boxes_only:
        raise InputError(
            f"This model needs a mask for every object, and some in {boxes_only[0]} have only a box. Train a box "
            "model with --model, such as fasterrcnn or rf_detr, or fill the boxes with --boxes-as-masks."
        )
    pairs = train_val(datasets, needs.split_rule, needs.history)
    history = _with_unused(needs.history, datasets, pairs)
    if least := settings.min_visible_keypoints:
        # Otherwise `evaluate` would take the images with too few keypoints for new ones.
        history = history.extended(record for train, _ in pairs for record in train.records)
        named = zip(pairs, datasets, strict=True)
        pairs = [(_with_visible_keypoints(train, least, dataset.path), val) for (train, val), dataset in named]
    train, val = (merge(splits, datasets) for splits in zip(*pairs, strict=True))
    paths = [record.path for record in train.records]
    images = _reader(needs, sample_images(paths), [*paths, *(record.path for record in val.records)])
    num_keypoints = len(train.keypoints.names) if task == "keypoint" and train.keypoints else None
    read = partial(load_example, masks=task == "mask", num_keypoints=num_keypoints, images=images)
    names = SavedSplit.of_sets([SavedSplit.of(*pair) for pair in pairs])
    names = replace(names, skipped=sum(dataset.skipped for dataset in datasets), early_rules=needs.has_early_rules)
    return TrainingData(task, train, val, read, images=images, tile=settings.tile or None, names=names, history=history)


def from_datasets(
    data: Any, val_data: Any | None, needs: Needs, classes: Sequence[str] | None, scratch: Path
) -> TrainingData:
    """Read every item once, to check it and to size the slots. Validation images are saved in `scratch`."""
    if needs.settings.tile or needs.settings.classes:
        raise InputError("data.tile and data.classes are for data sets in files. Crop or relabel in the Dataset.")
    target: Any = next(filter(lambda each: each.keys() - {"image_id"}, _targets(data)), {})
    task = needs.task or _richest_task("masks" in target, "keypoints" in target)
    schema = _keypoint_schema(data) if task == "keypoint" else None
    num_classes = len(classes) + 1 if classes else needs.num_classes
    images = _reader(needs, _item_images(data, ImageReader(needs.channels or 3, needs.settings.pixel_range)))

    def checked(dataset: Any, name: str) -> TorchDataset:
        fetch(dataset, 0, name)
        return TorchDataset(
            dataset,
            name,
            num_classes=num_classes or _MOST_UNNAMED_CLASSES,
            masks=task == "mask",
            num_keypoints=len(schema.names) if schema else None,
            images=images,
        )

    source = checked(data, "data")
    train = Split(tuple(source.outline(index, scratch) for index in _progress(range(len(data)))), (), (), schema)
    if not any(map(training_objects, train.records)):
        raise InputError("No item of the Dataset has an object. Check the boxes and `iscrowd` that it returns.")
    sources, splits = [source], {"train": train}
    if val_data is not None:
        sources.append(checked(val_data, "val_data"))
        frozen = tuple(sources[1].freeze(index, scratch) for index in _progress(range(len(val_data))))
        if not any(record.annotations for record in frozen):
            raise InputError("No item of val_data has an object, so it cannot be scored. Check its boxes, or omit it.")
        splits["val"] = replace(train, records=frozen)
    whole = DataSet(Path("data"), None, splits, (), task == "mask", schema is not None)
    pairs = _as_stored(whole, needs.stored) or _one_image(whole) or train_val([whole], needs.split_rule, needs.history)
    ((train, held_out),) = pairs
    history, val_records = _with_unused(needs.history, [whole], pairs), held_out.records
    if val_records[0] in splits["train"].records:  # Held out of `data`, whose items are not saved yet.
        indices = [int(record.image_id) for record in val_records]
        val_records = tuple(source.freeze(index, scratch) for index in _progress(indices))

    labels = range(1, num_classes or 1 + max(each.label for r in train.records + val_records for each in r.annotations))
    train = replace(train, classes=tuple(classes or map(str, labels)), category_ids=tuple(labels))
    val = replace(train, records=val_records)
    return TrainingData(task, train, val, source.example, sources, images, history=history)


def _one_image(items: DataSet) -> list[tuple[Split, Split]] | None:
    """Allow one image as both `data` and `val_data`, which tests whether a model can learn it."""
    digests = {record.digests for split in items.splits.values() for record in split.records}
    if "val" not in items.splits or len(digests) > 1:
        return None
    logger.warning("val_data is the one image of data, so the score tells only whether the model can learn that.")
    return [(items.splits["train"], items.splits["val"])]


def _as_stored(items: DataSet, stored: SavedSplit | None) -> list[tuple[Split, Split]] | None:
    """Restore a run's split by the items' indices, since a Dataset's random transforms change their digests."""
    by_name = {record.path.name: record for split in items.splits.values() for record in split.records}
    if stored is None or not by_name.keys() >= {*stored.train, *stored.val}:
        return None
    train, val = (tuple(by_name[name] for name in names) for names in (stored.train, stored.val))
    return [(replace(items.splits["train"], records=train), replace(items.splits["train"], records=val))]


def _reader(needs: Needs, samples: Iterable[Pixels], files: Sequence[Path] = ()) -> ImageReader:
    """Choose the channels and pixel range that `needs` leaves open, and refuse images with other channels.

    files: all the images that the run reads. Without them, only the samples are checked against the chosen range.
    """
    bands: list[int] = []

    def counted() -> Iterator[Pixels]:
        for image in samples:
            bands.append(getattr(image, "shape", (0, 0, 3))[2])
            yield image

    explicit = needs.settings.pixel_range
    is_open = not (explicit or needs.keeps_ranges)
    found = choose_ranges(counted(), is_binding=is_open and not files) or None
    if is_open:
        check_depths(files, found)
    unusual = [count for count in bands if count not in (1, 3)]
    channels = needs.channels or (unusual[0] if unusual else 3)
    if other := [count for count in unusual if count != channels]:
        raise InputError(
            f"Some images have {other[0]} bands, but the model takes {channels}. Set model.in_channels to {other[0]}."
        )
    return ImageReader(channels, found if is_open else explicit)


def _item_images(data: Any, images: ImageReader) -> Iterator[Pixels]:
    for index in spread(range(len(data)), SAMPLED_IMAGES):
        with seeded(index):
            image = fetch(data, index, "data")[0]
        yield item_pixels(image, f"data[{index}]", images)


def _richest_task(has_masks: bool, has_keypoints: bool) -> Task:
    return "keypoint" if has_keypoints else "mask" if has_masks else "box"


def _with_unused(history: History, datasets: Sequence[DataSet], pairs: Sequence[tuple[Split, Split]]) -> History:
    """Add the test split, and the images that were left out of training, to the history as held out."""
    used = {id(record) for pair in pairs for split in pair for record in split.records}
    records = (record for dataset in datasets for split in labelled_splits(dataset) for record in split.records)
    return history.extended(held_out=(record for record in records if id(record) not in used))


def _targets(data: Any) -> Iterator[Any]:
    yield fetch(data, 0, "data")[1]  # This also checks that it has a length.
    yield from (fetch(data, index, "data")[1] for index in range(1, len(data)))


def _keypoint_schema(data: Any) -> KeypointSchema:
    for target in _targets(data):
        if len(keypoints := target.get("keypoints", ())):
            logger.warning("A Dataset does not say which keypoints mirror each other, so flips are off.")
            return KeypointSchema(tuple(str(number) for number in range(1, len(keypoints[0]) + 1)))
    raise InputError("No item of the Dataset has `keypoints`. Return them as [objects, keypoints, 3].")


def _progress(indices: Sequence[int]) -> Iterable[int]:
    return tqdm(indices, "Checking the Dataset", unit="image", leave=False, delay=2)


def _with_visible_keypoints(split: Split, least: int, path: Path) -> Split:
    def visible(record: Record) -> int:
        return sum(int((each.keypoints[:, 2] > 0).sum()) for each in record.annotations if each.keypoints is not None)

    records = tuple(record for record in split.records if visible(record) >= least)
    if not records:
        raise InputError(
            f"No training image of {path} has {least} visible keypoints. Lower data.min_visible_keypoints."
        )
    logger.info("%d of %d training images have %d or more visible keypoints.", len(records), len(split.records), least)
    return replace(split, records=records)
