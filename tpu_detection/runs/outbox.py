"""Checkpoints that a store has refused for now. They wait on the local disk, also for a later process."""

import logging
from collections.abc import Mapping

from tpu_detection.core.storage import Location, StoreError, cache_folder
from tpu_detection.runs.checkpoint import Manifest, read_file, read_manifest, remove_checkpoint, write_checkpoint
from tpu_detection.runs.checkpoint_store import checkpoint_at, saved_steps

logger = logging.getLogger(__name__)


class Outbox:
    """identity: tells this run from another that once had its place."""

    def __init__(self, run: Location, identity: str) -> None:
        self._run = run
        self.folder = Location.of(cache_folder("unsent", f"{run} {identity}"))

    @property
    def steps(self) -> list[int]:
        return saved_steps(self.folder) if self._run.is_remote else []

    def keep(self, manifest: Manifest, files: Mapping[str, bytes], cause: StoreError) -> None:
        write_checkpoint(kept := checkpoint_at(self.folder, manifest.step), manifest, files)
        logger.warning("%s The checkpoint is kept in %s, and will be sent again.", cause, kept)

    def send(self) -> None:
        for step in reversed(self.steps):
            manifest = read_manifest(kept := checkpoint_at(self.folder, step))
            files = {name: read_file(kept, manifest, name) for name in manifest.sha256}
            write_checkpoint(checkpoint_at(self._run, step), manifest, files)
            remove_checkpoint(kept)
            logger.info("Sent the checkpoint of step %d to %s.", step, self._run)

    def clear(self) -> None:
        if self._run.is_remote:
            self.folder.remove()
