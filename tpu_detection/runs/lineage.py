"""The images that a run was trained on, together with those of the runs whose weights it began from."""

from contextlib import suppress

from tpu_detection.core.storage import Location
from tpu_detection.data.saved_split import SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint import MANIFEST, read_manifest
from tpu_detection.runs.checkpoint_store import find_checkpoints


def split_with_ancestors(folder: Location) -> SavedSplit:
    """folder: a checkpoint or an export. Only earlier runs that are still on the local disk count."""
    splits = {folder.text: SavedSplit.read(folder)}
    with suppress(InputError, OSError):
        while MANIFEST in folder.names() and (place := read_manifest(folder).config.model.weights_place):
            if "://" in place or (folder := find_checkpoints(Location.of(place))[-1]).text in splits:
                break
            splits[folder.text] = SavedSplit.read(folder)
    return SavedSplit.of_sets([part for split in splits.values() for part in split.sets or [split]])
