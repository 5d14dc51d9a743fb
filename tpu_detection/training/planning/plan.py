"""Decide what a `train` command will do: its config, and the state that it starts from. Nothing is written."""

import math
import time
from dataclasses import dataclass

from tpu_detection.config import Config
from tpu_detection.core.canvas import Size, smallest_canvas
from tpu_detection.core.records import Record
from tpu_detection.core.tiling import tile_size
from tpu_detection.data.augmentation.step_sizes import step_canvases
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.mask_rasters import RASTER
from tpu_detection.data.training_data import TrainingData
from tpu_detection.data.vanishing import warn_of_vanishing
from tpu_detection.errors import InputError
from tpu_detection.models.build import model_canvases
from tpu_detection.runs.checkpoint import Snapshot
from tpu_detection.runs.run_folder import RunRecord
from tpu_detection.runtime.batch_layout import images_per_chip
from tpu_detection.runtime.device import Device
from tpu_detection.runtime.memory import host_memory
from tpu_detection.storage.location import Location
from tpu_detection.training import schedule
from tpu_detection.training.planning import derive, resume
from tpu_detection.training.planning.request import Request
from tpu_detection.training.planning.settings import Settings

_BATCHES_IN_MEMORY = 4


@dataclass(frozen=True)
class Plan:
    record: RunRecord
    settings: Settings
    order: BatchOrder
    is_new: bool
    """True if the folder holds no earlier part of this run."""
    snapshot: Snapshot | None
    borrowed_from: Location | None
    """The snapshot's folder, if that belongs to another run."""

    @property
    def total_steps(self) -> int:
        return schedule.total_steps(self.record.config, self.order.steps_per_epoch)

    @property
    def canvases(self) -> list[Size]:
        """Return every canvas that a training step may have."""
        drawn, has_plain = step_canvases(self.record.config), self.record.config.augment.plain_epochs
        return sorted({*drawn, *(self.order.groups if has_plain or not drawn else ())})


def make_plan(
    request: Request,
    settings: Settings,
    run: resume.EarlierRun | None,
    data: TrainingData,
    device: Device,
    out: Location,
    earlier: RunRecord | None,
    resume_from: Location | None,
    dry_run: bool = False,
) -> Plan:
    """Derive the config and find the state to start from.

    earlier: the record in `out`, read under the folder's lock. Its checkpoints come before `resume_from`.
    """
    snapshot, source = resume.read_state(out if earlier else None, resume_from, download=not dry_run)
    config = derive.choose_config(data, device, settings, run.config if run else None)
    if run and run.is_rerun:
        config = config.model_copy(update={"derived": run.config.derived})
    config = config.without_secrets()
    if earlier:
        resume.check_same_run(out, earlier, config, data)
    if snapshot and source:
        resume.check_continuation(source, snapshot, config, data)
    canvases = training_canvases(config, data)
    _check_batch(config, data, device, max([*canvases, *step_canvases(config)], key=math.prod))
    record = RunRecord(
        request=request.digest,
        data_digest=data.digest,
        content_digest=data.content_digest,
        config=config,
        started=time.time(),
    )
    order = BatchOrder(canvases, config.train.batch_size, config.train.seed)
    plan = Plan(record, settings, order, earlier is None, snapshot, source)
    if snapshot and source and snapshot.progress.step > plan.total_steps:
        raise InputError(
            f"{source} is at step {snapshot.progress.step}, but this run ends at step {plan.total_steps}. "
            "Raise train.epochs or --max-steps."
        )
    return plan


def training_canvases(config: Config, data: TrainingData) -> list[Size]:
    """Return each example's canvas. Refuse an image that fits none, and warn if resizing makes objects vanish."""
    inputs, canvases = config.model.inputs, model_canvases(config)

    def own_canvas(record: Record) -> Size:
        size = tile_size((record.height, record.width), data.tile)
        try:
            return smallest_canvas([inputs.resized(size, max(inputs.min_sizes))], canvases)
        except InputError as error:
            raise InputError(f"{record.path} does not fit data.canvases. {error}") from None

    for record in data.val.records:
        own_canvas(record)
    side = config.augment.large_scale_jitter
    warn_of_vanishing(data.train.records, inputs, data.tile)
    return [(side, side) if side else own_canvas(each) for each in data.examples]


def _check_batch(config: Config, data: TrainingData, device: Device, canvas: Size) -> None:
    """Refuse a batch that does not divide among the chips, or cannot fit in the host's memory.

    Only the padded input is counted, so no feasible run is refused. A described slice has other hosts than this one.
    """
    images = images_per_chip(config, device.chips) * config.train.micro_batches * device.chips // device.hosts.count
    masks = data.slot_counts(config)[-1] * RASTER**2 if data.task == "mask" else 0
    needed = _BATCHES_IN_MEMORY * images * (data.images.channels * math.prod(canvas) + masks)
    if not device.described and needed > (present := host_memory()):
        raise InputError(
            f"Batches of {images} images at {canvas[0]}x{canvas[1]} with {config.data.object_slots} object slots need "
            f"{needed / 2**30:.0f} GiB before the model has run, and this process may have {present / 2**30:.0f}. "
            "Lower train.batch_size, the image size or data.object_slots."
        )
