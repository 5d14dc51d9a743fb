"""Keep checkpoints on the local disk while an object store is down, so that this or a later process can send them."""

import logging
from collections.abc import Mapping

from tpu_detection.errors import InputError
from tpu_detection.runs.checkpoint import (
    WEIGHTS,
    Damaged,
    Manifest,
    read_file,
    read_manifest,
    remove_checkpoint,
    write_checkpoint,
)
from tpu_detection.runs.checkpoint_store import checkpoint_at, saved_steps
from tpu_detection.storage.location import Location, StoreError, cache_folder

logger = logging.getLogger(__name__)


class Outbox:
    """An outbox holds one run's unsent checkpoints. `identity` tells that run from earlier ones at the same URL."""

    def __init__(self, run: Location, identity: str) -> None:
        self._run = run
        self.folder = Location.of(cache_folder("unsent", f"{run} {identity}"))
        self.lost: set[int] = set()
        """The steps whose checkpoints were found damaged."""

    @property
    def steps(self) -> list[int]:
        return saved_steps(self.folder) if self._run.is_remote else []

    def keep(self, manifest: Manifest, files: Mapping[str, bytes], cause: StoreError) -> None:
        try:
            write_checkpoint(kept := checkpoint_at(self.folder, manifest.step), manifest, files)
        except InputError as error:
            raise InputError(f"{cause} Nor can the checkpoint wait on this machine. {error}") from error
        logger.warning("%s The checkpoint is kept in %s, and will be sent again.", cause, kept)

    def send(self) -> None:
        for step in reversed(self.steps):
            kept = checkpoint_at(self.folder, step)
            try:
                manifest = read_manifest(kept)
                files = {name: read_file(kept, manifest, name) for name in dict.fromkeys([WEIGHTS, *manifest.sha256])}
            except Damaged as error:
                logger.warning("%s That checkpoint is dropped, and not sent to %s.", error, self._run)
                self.lost.add(step)
                kept.remove()
                continue
            write_checkpoint(checkpoint_at(self._run, step), manifest, files)
            remove_checkpoint(kept)
            logger.info("Sent the checkpoint of step %d to %s.", step, self._run)

    def clear(self) -> None:
        if self._run.is_remote:
            self.folder.remove()
