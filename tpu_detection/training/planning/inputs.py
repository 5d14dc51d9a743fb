"""Read the data for a request, in the light of any run that it goes on with."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tpu_detection.config import Config
from tpu_detection.data.for_training import Needs
from tpu_detection.data.identity.history import History
from tpu_detection.data.splitting.lost_images import as_in_run, report_changes
from tpu_detection.data.splitting.saved_split import SPLIT_FILE, SavedSplit
from tpu_detection.data.training_data import TrainingData
from tpu_detection.errors import InputError
from tpu_detection.runs import run_folder
from tpu_detection.runs.checkpoint_store import CHECKPOINTS, saved_steps
from tpu_detection.runs.run_folder import RunRecord
from tpu_detection.runtime.device import Device
from tpu_detection.storage.location import Location
from tpu_detection.training.planning import derive, resume
from tpu_detection.training.planning.auto_tiles import with_needed_tiles
from tpu_detection.training.planning.initial_weights import FirstWeights, read_first_weights
from tpu_detection.training.planning.request import SKIP_BAD_IMAGES, Request, Stated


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
    history = weights.history if weights else History()
    if request.model is not None and request.model.trained_images:
        history |= History.from_dict(request.model.trained_images)
    needs = replace(derive.needs_of(stated, device), history=history)
    read_for_runs: dict[str, tuple[TrainingData, TrainingData | None]] = {}

    def read_for(run: _Earlier, saved: SavedSplit) -> tuple[TrainingData, TrainingData | None]:
        """The data as it is now, and as the run had it. The latter is None if it is other data."""
        if run.folder.text not in read_for_runs:
            data = read(_as_begun(needs, run, saved))
            same = data if data.digest == run.digests[0] else as_in_run(data, saved, run.digests)
            read_for_runs[run.folder.text] = data, same
        return read_for_runs[run.folder.text]

    if not isinstance(out, Location):

        def is_own(folder: Location, record: RunRecord) -> bool:
            run = _run_in(folder, record)
            if run is None or not request.began(record.request, record.config):
                return False
            data, same = read_for(run, SavedSplit.read(folder))
            return (same or data).matches(*run.digests)

        name = Path(out).stem
        folder = out = hosts.on_first(lambda: run_folder.default_folder(name, is_own))
        found = None if overwrite else hosts.on_first(lambda: _run_in(folder, run_folder.record_in(folder)))
        earlier = found or earlier
    if overwrite and weights:
        _check_not_replaced(out, Location.of(weights.source))
    if overwrite and source and earlier:
        _check_not_replaced(out, earlier.folder)
    run = earlier
    if (saved := hosts.on_first(lambda: _split_of(run))) is None or run is None:
        data, stated = with_needed_tiles(read(needs), stated, device)
        return Inputs(request, stated, weights, data, out)
    data, same = read_for(run, saved)
    if same:
        report_changes(data, saved)
    data = same or data
    if run.request and request.began(run.request, run.config):
        data = replace(data, tile=run.config.data.tile or None)
    elif run.config.data.tile:
        data, stated = with_needed_tiles(data, stated, device)
    return Inputs(request, stated, weights, data, out)


def _run_in(folder: Location, record: RunRecord | None) -> _Earlier | None:
    if record is None:
        return None
    return _Earlier(record.config, (record.data_digest, record.content_digest), folder, record.request)


def _checkpoint_for(out: Location | None, source: Location | None) -> _Earlier | None:
    if (found := resume.earlier_run(out, source)) is None:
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


def _split_of(run: _Earlier | None) -> SavedSplit | None:
    """None also for a run that was stopped before it had written the file."""
    return SavedSplit.read(run.folder) if run and SPLIT_FILE in run.folder.names() else None


def _as_begun(needs: Needs, run: _Earlier, saved: SavedSplit) -> Needs:
    """A run keeps its split, and the range of pixels that it began with."""
    history = History() if saved.early_rules else saved.history
    needs = replace(needs, history=history, stored=saved)
    if needs.settings.pixel_range:
        return needs
    settings = needs.settings.model_copy(update={"pixel_range": run.config.data.pixel_range})
    return replace(needs, settings=settings, keeps_ranges=True)
