"""Record a few steady training steps with the device's profiler."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tpu_detection.errors import InputError
from tpu_detection.runtime.device import Device
from tpu_detection.storage.location import Location

logger = logging.getLogger(__name__)

_WARMUP_STEPS, _RECORDED_STEPS = 4, 3


class Profiler:
    """Waits for a few steps in a row that do not compile, and records the next ones. A compile restarts the wait."""

    def __init__(self, device: Device, folder: Location) -> None:
        self._device, self._folder = device, folder
        self._recording = ExitStack()
        self._steady_steps, self._is_saved = 0, False

    def after_step(self, *, compiled: bool) -> None:
        if self._is_saved:
            return
        if compiled:
            self.interrupt()
            return
        self._steady_steps += 1
        if self._steady_steps == _WARMUP_STEPS:
            self._start()
        elif self._steady_steps == _WARMUP_STEPS + _RECORDED_STEPS:
            self._device.wait()
            self._is_saved = True
            self._recording.close()

    def interrupt(self) -> None:
        """Discard the recording in progress. Call it before work that is not a training step."""
        self._recording.close()
        self._steady_steps = min(self._steady_steps, _WARMUP_STEPS - 1)

    def close(self) -> None:
        self.interrupt()
        if not self._is_saved:
            steps = _WARMUP_STEPS + _RECORDED_STEPS
            logger.warning("No profile was saved: profiling needs %d steps in a row that do not compile.", steps)

    def _start(self) -> None:
        self._device.wait()
        scratch = Path(self._recording.enter_context(tempfile.TemporaryDirectory(prefix="tpu-detection-")))
        self._recording.callback(self._save, scratch)
        self._recording.enter_context(self._device.front_end.profile(scratch))

    def _save(self, scratch: Path) -> None:
        if not self._is_saved:
            return
        try:
            for path in filter(Path.is_file, scratch.rglob("*")):
                (self._folder / path.relative_to(scratch).as_posix()).write(path.read_bytes())
        except InputError as error:
            logger.warning("The profile was not saved. %s", error)
            return
        viewer = self._device.front_end.profile_viewer
        logger.info("Saved a trace of %d steps in %s. Open it with %s.", _RECORDED_STEPS, self._folder, viewer)
