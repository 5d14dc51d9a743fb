"""Tell the models of a comparison apart: by short names, and by the settings in which they differ."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tpu_detection.config import Config
from tpu_detection.config.nested import flattened
from tpu_detection.credentials import without_secrets
from tpu_detection.data.splitting.saved_split import SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.exports import manifest as exports
from tpu_detection.runs import checkpoint
from tpu_detection.runs.checkpoint_store import CHECKPOINTS
from tpu_detection.runs.run_folder import METRICS, record_in
from tpu_detection.storage.location import Location

_IN_ANY_RUN = re.compile(r"best|step-\d+|(results|predictions|checkpoint|export|config)\.json|model\.safetensors")
_NO_EFFECT = ("version", "tpu", "derived.", "checkpoint.", "data.workers", "data.object_slots", "train.eval_every")
"""These keys, or the keys that begin so, do not change what a model learns."""
_FITTED_TO_THE_DATA = {"data.canvases", "train.head_slots"}


def short_names(places: Sequence[Location | None]) -> list[str]:
    """Name each model by as few of the last parts of its path as tell it apart. None stands for a model in memory."""
    paths = [_parts(place) if place else [f"model {number}"] for number, place in enumerate(places, 1)]

    def name(parts: list[str]) -> str:
        rivals = [other for other in paths if other != parts]
        lengths = range(2 if _IN_ANY_RUN.fullmatch(parts[-1]) else 1, len(parts))
        length = next((n for n in lengths if all(other[-n:] != parts[-n:] for other in rivals)), len(parts))
        return "/".join(parts[-length:])

    names, seen = [], Counter[str]()
    for each in map(name, paths):
        seen[each] += 1
        names.append(each if seen[each] == 1 else f"{each} ({seen[each]})")
    return names


def _parts(place: Location) -> list[str]:
    path = str(place) if place.is_remote else os.path.abspath(place.path).replace(os.sep, "/")
    *parents, last = path.split("/")
    return [*(part for part in parents if part and part != CHECKPOINTS), last]


def settings_in(folder: Location | None) -> dict[str, Any]:
    """Return what a checkpoint, an export or a run's folder says of how its model was made."""
    if folder is None:
        return {}
    settings: dict[str, Any] = {}
    with suppress(InputError):  # Scores need none of these files, so a damaged one only leaves gaps in the table.
        if checkpoint.MANIFEST in (names := folder.names()):
            run = checkpoint.read_manifest(folder)
            settings = _of_config(run.config) | {"step": run.step}
            digests = run.data_digest, run.content_digest
        elif exports.MANIFEST in names:
            export = exports.read_export_manifest(folder)
            own = export.model_dump(mode="json", include={"format", "canvases", "score_threshold", "max_detections"})
            return dict(flattened({"export": own, "data": {"tile": export.data.tile or None}}))
        elif record := record_in(folder):
            settings, digests = _of_config(record.config), (record.data_digest, record.content_digest)
            with suppress(OSError, ValueError, KeyError, TypeError):  # A run's own results are from its last step.
                settings["step"] = json.loads((folder / METRICS).read())["steps"]
        else:
            return {}
        settings["training images"] = len(SavedSplit.read(folder).train)
        if all(digests):
            settings["digest of the data"] = "".join(each[:4] for each in digests)
    return settings


def _of_config(config: Config) -> dict[str, Any]:
    settings = dict(flattened(config.shareable().model_dump(mode="json")))
    settings["data.tile"] = config.data.tile or None
    fitted = {key for key in _FITTED_TO_THE_DATA & config.derived.keys() if config.derived[key] == settings[key]}
    return {
        key: "automatic" if key in fitted else without_secrets(value) if isinstance(value, str) else value
        for key, value in settings.items()
        if not key.startswith(_NO_EFFECT)
    }


def differing(settings: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the models' values of each key on which two disagree. A model that lacks a key has no say in it."""
    keys = dict.fromkeys(key for own in settings.values() for key in own)
    rows = {key: {name: own[key] for name, own in settings.items() if key in own} for key in keys}
    return {key: row for key, row in rows.items() if any(each != next(iter(row.values())) for each in row.values())}
