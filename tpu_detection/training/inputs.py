"""Read the data for a request, in the light of any run that it goes on with."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tpu_detection.config import Config
from tpu_detection.core.storage import Location
from tpu_detection.data.lost_images import as_in_run, report_changes
from tpu_detection.data.saved_split import SavedSplit
from tpu_detection.data.sources import Needs
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.runs import run_folder
from tpu_detection.runs.checkpoint_store import CHECKPOINTS, saved_steps
from tpu_detection.runs.run_folder import RunRecord
from tpu_detection.runtime.device import Device
from tpu_detection.training import autoconfig, resuming
from tpu_detection.training.first_weights import FirstWeights, read_first_weights
from tpu_detection.training.request import SKIP_BAD_IMAGES, Request, Stated


@dataclass(frozen=True)
class Inputs:
    request: Request
    stated: Stated
    weights: FirstWeights | None
    """None also where a begun run no longer needs them."""
    data: TrainingData
    out: Location


@dataclass(frozen=True)
class _Earlier:
    """A run, or one of its checkpoints."""

    config: Config
    digests: tuple[str, str]
    folder: Location
    request: str | None = None


def gather_inputs(
    request: Request,
    read: Callable[[Needs], TrainingData],
    device: Device,
    out: Location | str,
    source: Location | None,
    overwrite: bool,
) -> Inputs:
    """out: the run's folder, or else the name for a default one. source: that of --resume-from."""
    hosts = device.hosts
    given = out if isinstance(out, Location) and not overwrite else None
    own = hosts.on_first(lambda: _run_in(given, run_folder.record_in(given)) if given and not source else None)
    earlier = own or hosts.on_first(lambda: _checkpoint_for(given, source))
    if earlier and source and request.config is None:
        # What the saved tensors depend on is not worked out again.
        derived = {key: value for key, value in earlier.config.derived.items() if not key.startswith(("model", "data"))}
        request = Request.of(earlier.config.model_copy(update={"derived": derived}), request.flags, request.model)

    weights, place = None, request.weights_place
    if own and own.request and request.began(own.request, own.config):  # Its first weights may be gone by now.
        if place and not hosts.on_first(lambda: saved_steps(own.folder)):  # Only the request has a URL's token.
            weights = hosts.on_first(lambda: read_first_weights(place))
        skipping = {key: value for key, value in request.flags.items() if key == SKIP_BAD_IMAGES}
        stated = Request.of(own.config.model_copy(update={"derived": {}}), skipping, request.model).stated(None)
    else:
        if place and not (earlier and source):
            weights = hosts.on_first(lambda: read_first_weights(place))
        stated = request.stated(weights)
    needs = autoconfig.needs_of(stated, device)
    data = read(_with_ranges(needs, earlier))

    if not isinstance(out, Location):

        def is_own(folder: Location, record: RunRecord) -> bool:
            began = request.began(record.request, record.config)
            return began and _same_data(data, _run_in(folder, record)) is not None

        name = Path(out).stem
        folder = out = hosts.on_first(lambda: run_folder.default_folder(name, is_own))
        found = None if overwrite else hosts.on_first(lambda: _run_in(folder, run_folder.record_in(folder)))
        if found and found.config.data.pixel_range != data.images.ranges:
            data = read(_with_ranges(needs, found))
        earlier = found or earlier
    if overwrite and weights:
        _check_not_replaced(out, Location.of(weights.source))
    if overwrite and source and earlier:
        _check_not_replaced(out, earlier.folder)
    if earlier and (run := earlier).digests[0] != data.digest:
        saved = hosts.on_first(lambda: SavedSplit.read(run.folder))
        if restored := as_in_run(data, saved, run.digests):
            report_changes(data, saved)
            data = restored
    return Inputs(request, stated, weights, data, out)


def _run_in(folder: Location, record: RunRecord | None) -> _Earlier | None:
    if record is None:
        return None
    return _Earlier(record.config, (record.data_digest, record.content_digest), folder, record.request)


def _checkpoint_for(out: Location | None, source: Location | None) -> _Earlier | None:
    if (found := resuming.earlier_run(out, source)) is None:
        return None
    folder, manifest = found
    config = manifest.config
    with suppress(InputError):  # A checkpoint holds no paths, but its run may still say where the weights were.
        record = run_folder.record_in(folder.parent.parent)
        if record and record.config.shareable() == config:
            config = record.config
    return _Earlier(config, (manifest.data_digest, manifest.content_digest), folder)


def _check_not_replaced(out: Location, start: Location) -> None:
    """start: what the run's weights are read from."""

    def full_name(place: Location) -> str:
        return str(place if place.is_remote else place.path.resolve())

    if full_name(start).startswith(full_name(out / CHECKPOINTS / "step-")):
        raise InputError(f"--overwrite would remove {start}, which this run starts from. Choose another --out.")


def _with_ranges(needs: Needs, earlier: _Earlier | None) -> Needs:
    """A run keeps the range of pixels that it began with."""
    if earlier is None or needs.settings.pixel_range:
        return needs
    settings = needs.settings.model_copy(update={"pixel_range": earlier.config.data.pixel_range})
    return replace(needs, settings=settings, keeps_ranges=True)


def _same_data(data: TrainingData, run: _Earlier | None) -> TrainingData | None:
    assert run is not None
    return data if data.matches(*run.digests) else as_in_run(data, SavedSplit.read(run.folder), run.digests)
