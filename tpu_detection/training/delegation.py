"""Train in a process for each chip. The user's callbacks stay in the caller's process, where their effects belong."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partialmethod
from typing import Any, TypeVar

from tpu_detection.runs.checkpoint import Progress
from tpu_detection.runtime import chip_process
from tpu_detection.runtime.batch_layout import UnevenBatch
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.runtime.processes import Processes
from tpu_detection.training.callbacks import Callback, RunView, time_limit

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Run = Callable[[Device, Sequence[Callback]], Result]


def on_every_chip(run: Run[Result], device: Device, callbacks: Sequence[Callback], *, plans_only: bool) -> Result:
    """Return `run(device, callbacks)`, called here or in the processes that the device is delegated to."""
    is_remote = device.is_delegated and not plans_only
    try:
        return _in_processes(run, device, callbacks) if is_remote else run(device, callbacks)
    except UnevenBatch as error:
        # A TPU's chips can only start together. GPUs are independent, so a small batch runs on fewer.
        fewer = max(count for count in range(1, device.chips + 1) if error.args[1] % count == 0)
        if device.is_tpu or not device.is_delegated or fewer == device.chips:
            raise
    logger.info("The batch does not divide among %d devices, so the run uses %d.", device.chips, fewer)
    device = replace(device, chips=fewer) if fewer > 1 else open_device(device.name, device.precision)
    return on_every_chip(run, device, callbacks, plans_only=plans_only)


def _in_processes(run: Run[Result], device: Device, callbacks: Sequence[Callback]) -> Result:
    caller, names = _Caller(callbacks), [type(each).__name__ for each in callbacks]

    def on_chip() -> Result:
        # A checkpoint keeps each callback's state under the name of its class.
        relays = [type(name, (_Relay,), {})(index) for index, name in enumerate(names)]
        return run(open_device(device.name, device.precision), relays)

    try:
        return Processes.shared(device.name, device.chips).call(on_chip, answer=caller.answer)[0]
    except _CallbackFailed as failed:
        raise caller.errors[failed.args[0]] from None


class _CallbackFailed(Exception):
    """Carries the index of an error in `_Caller.errors`, since the error itself may not survive pickling."""


class _Relay(Callback):
    def __init__(self, index: int) -> None:
        self._index = index

    def state_dict(self) -> dict[str, Any]:
        return self._call("state_dict", None)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._call("load_state_dict", None, state)

    def _call(self, method: str, run: RunView | None, *arguments: Any) -> Any:
        view = run and (run.folder, run.config, run.classes, run.total_steps) if method == "on_start" else None
        result, stop, save = chip_process.ask(self._index, method, view, run and run.step, arguments)
        if run and stop:
            run.request_stop()
        if run and save:
            run.request_save()
        if isinstance(result, _CallbackFailed):
            raise result
        return result

    on_start: Any = partialmethod(_call, "on_start")
    on_step: Any = partialmethod(_call, "on_step")
    on_checkpoint: Any = partialmethod(_call, "on_checkpoint")
    on_evaluation: Any = partialmethod(_call, "on_evaluation")
    on_end: Any = partialmethod(_call, "on_end")


class _Caller:
    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks, self._progress = callbacks, Progress()
        self._run: RunView | None = None
        self.errors: list[Exception] = []

    def answer(self, index: int, method: str, view: Any, step: int | None, arguments: Any) -> tuple[Any, bool, bool]:
        """Call a callback's method. Return its result, whether a stop was requested, and whether a save was."""
        if view and self._run is None:
            folder, config, classes, total_steps = view
            self._run = RunView(folder, config, classes, total_steps, self._progress)
        if step is not None:
            self._progress.step, arguments = step, (self._run, *arguments)
        try:
            with time_limit():
                result = getattr(self._callbacks[index], method)(*arguments)
        except Exception as error:
            self.errors.append(error)
            result = _CallbackFailed(len(self.errors) - 1)
        if step is None or self._run is None:
            return result, False, False
        save, self._run.save_requested = self._run.save_requested, False
        return result if isinstance(result, _CallbackFailed) else None, self._progress.stop_requested, save
