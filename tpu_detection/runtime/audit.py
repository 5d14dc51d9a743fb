"""Count the compiles, executions and CPU fallbacks of any code on a TPU, and explain why it recompiled."""

import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tpu_detection.backend import imported_front_ends, is_static
from tpu_detection.core.input_listeners import listeners
from tpu_detection.wording import counted

_LIBRARIES = ("torch", "torchvision", "torch_xla", "torch_tpu", "tpu_detection", "contextlib", "functools")


@dataclass(frozen=True)
class Fallback:
    """An op that XLA ran on the CPU."""

    op: str
    count: int
    caller: str
    """The user's file and line. For an op of the backward pass, this is the line that calls `backward`."""

    def __str__(self) -> str:
        return f"{self.op} fell back to the CPU {self.count}x at {self.caller}"


@dataclass(frozen=True)
class StepRecord:
    number: int
    compiles: int
    executions: int
    fallbacks: tuple[Fallback, ...]
    changed_inputs: tuple[str, ...]
    """How the inputs differ from the step before, when this step compiled."""

    def __str__(self) -> str:
        head = f"step {self.number}: {counted(self.compiles, 'compile')}, {counted(self.executions, 'execution')}"
        return "\n  ".join([head, *map(str, self.fallbacks), *self.changed_inputs])


class Audit:
    """The counts that `audit` has collected so far, with one record for each step."""

    def __init__(self) -> None:
        _wait_for_device()
        self.steps: list[StepRecord] = []
        self._compiled, self._executed = _compiles_and_executions()
        self._counters = _fallback_counters()
        self._fallbacks: Counter[tuple[str, str]] = Counter()
        self._inputs: dict[str, str] = {}
        self._earlier_inputs: dict[str, str] = {}
        self._transfers: Counter[str] = Counter()

    @property
    def compiles(self) -> int:
        return sum(step.compiles for step in self._steps_so_far())

    @property
    def fallback_count(self) -> int:
        return sum(fallback.count for step in self._steps_so_far() for fallback in step.fallbacks)

    def step(self, *, wait: bool = True) -> StepRecord:
        """End a step and return its record. Call it once in each iteration of your loop. It marks no XLA step.

        wait: let running programs finish. If False, the device never idles, but an execution may be counted late.
        """
        if wait:
            _wait_for_device()
        record = self._current()
        self.steps.append(record)
        self._compiled += record.compiles
        self._executed += record.executions
        self._earlier_inputs, self._inputs = self._inputs or self._earlier_inputs, {}
        self._fallbacks.clear()
        self._transfers.clear()
        return record

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps))

    def _steps_so_far(self) -> list[StepRecord]:
        return [*self.steps, self._current()] if self._note_inputs in listeners else self.steps

    def _current(self) -> StepRecord:
        self._collect_fallbacks()
        compiled, executed = _compiles_and_executions()
        compiles = compiled - self._compiled
        changed = [
            f"{name} changed from {self._earlier_inputs.get(name, 'absent')} to {self._inputs.get(name, 'absent')}"
            for name in self._earlier_inputs | self._inputs
            if compiles and self._earlier_inputs and self._inputs
            if self._earlier_inputs.get(name) != self._inputs.get(name)
        ]
        fallbacks = tuple(Fallback(op, count, caller) for (op, caller), count in self._fallbacks.items())
        return StepRecord(len(self.steps) + 1, compiles, executed - self._executed, fallbacks, tuple(changed))

    def _collect_fallbacks(self, caller: str = "an unknown line") -> None:
        counters = _fallback_counters()
        for op, count in (counters - self._counters).items():
            self._fallbacks[op, caller] += count
        self._counters = counters

    def _note_inputs(self, inputs: Any) -> None:
        for path, leaf in pytree.tree_flatten_with_path(inputs)[0]:
            if isinstance(leaf, Tensor):
                self._inputs[f"input{pytree.keystr(path)}"] = _describe(leaf)

    def _note_transfer(self, tensor: Tensor) -> None:
        caller = _users_line()
        self._transfers[caller] += 1
        self._inputs[f"tensor {self._transfers[caller]} sent to the device at {caller}"] = _describe(tensor)


class _Watcher(TorchFunctionMode):
    """Inspects each torch call, to attribute a fallback or an input to the line that caused it."""

    def __init__(self, report: Audit) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__get__" or torch.compiler.is_compiling() or not imported_front_ends():
            return result
        if name == "to" and is_static(result.device) and not is_static(args[0].device) and not _called_from_package():
            self._report._note_transfer(result)
        if _fallback_counters() != self._report._counters:
            self._report._collect_fallbacks(_users_line())
        return result


@contextmanager
def audit(*, lines: bool = True) -> Iterator[Audit]:
    """Watch what torch_xla or TorchTPU does in a `with` block. On a CPU or GPU every count is 0.

    lines: find the line behind each fallback and each tensor sent to the device. That slows tracing down.
    """
    report = Audit()
    listeners.append(report._note_inputs)
    try:
        with _Watcher(report) if lines else nullcontext():
            yield report
    finally:
        _wait_for_device()
        last = report._current()
        if last.compiles or last.executions or last.fallbacks or not report.steps:
            report.step()
        listeners.remove(report._note_inputs)


def _wait_for_device() -> None:
    for front_end in imported_front_ends():
        front_end.wait()


def _compiles_and_executions() -> tuple[int, int]:
    counters = [front_end.counters() for front_end in imported_front_ends()]
    return sum(each.compiles for each in counters), sum(each.executions for each in counters)


def _fallback_counters() -> Counter[str]:
    return sum((front_end.fallbacks() for front_end in imported_front_ends()), Counter())


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_filename != __file__)


def _called_from_package() -> bool:
    return any(_package(frame) == "tpu_detection" for frame in _callers())


def _users_line() -> str:
    frame = next((frame for frame in _callers() if _package(frame) not in _LIBRARIES), None)
    return "an unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
