"""Compile a recorded step as one program that updates its state in place, and run it again and again."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tpu_detection.backend.torchtpu import private
from tpu_detection.backend.torchtpu.recorder import Recording, place_of, record
from tpu_detection.backend.tracing import with_tensors

logger = logging.getLogger(__name__)

_MOST_COMPILES = 3
"""For one set of shapes, of a step that cannot be replayed."""


class RecordingTracer:
    """programs: gives the folder that keeps compiled programs, if there is one."""

    def __init__(self, function: Callable[..., Any], programs: Callable[[], Path | None]) -> None:
        self._function, self._programs = function, programs
        self._executables: dict[str, Any] = {}
        self._unreplayed: dict[tuple[torch.Size, ...], set[str]] = {}
        self._runs_op_by_op = False

    def prepare(self, variables: list[Tensor]) -> None:
        pass

    def trace(self, arguments: Any, variables: list[Tensor]) -> "_Trace | _OpByOp":
        if not self._runs_op_by_op:
            try:
                return _Trace(self, record(self._function, arguments), variables)
            except RuntimeError as error:
                if not private.is_read_while_recording(error):
                    raise
                self._runs_op_by_op = True
        with private.fusing(), torch.autograd.set_multithreading_enabled(False):
            return _OpByOp(self._function(*arguments))

    def note_unreplayed(self, key: str, variables: list[Tensor]) -> None:
        """A Python number is a constant of the program. If one keeps changing, many small programs cost far less."""
        keys = self._unreplayed.setdefault(tuple(each.shape for each in variables), set())
        keys.add(key)
        self._runs_op_by_op = len(keys) >= _MOST_COMPILES

    def executable(self, key: str, recording: Recording) -> Any:
        if key not in self._executables:
            self._executables[key] = self._loaded(key) or self._compiled(key, recording)
        return self._executables[key]

    def _loaded(self, key: str) -> Any:
        if not ((folder := self._programs()) and (folder / key).exists()):
            return None
        try:
            return private.deserialize((folder / key).read_bytes())
        except RuntimeError as error:
            logger.info("A stored program does not load here, so it is compiled again. %s", error)
            return None

    def _compiled(self, key: str, recording: Recording) -> Any:
        executable = private.compile_graph(recording.outputs, recording.placeholders, donated=recording.changed)
        if folder := self._programs():
            with suppress(OSError, RuntimeError):  # It costs only a compile after a restart.
                (folder / key).write_bytes(private.serialize(executable))
        return executable


@dataclass
class _OpByOp:
    """A call that has already run, in many programs."""

    result: Any
    left_device = True

    def replay(self) -> Any:
        raise RuntimeError("A call that left the device has no replay.")

    def run(self, replay: Any, *, once: bool) -> Any:
        return self.result

    def run_unreplayed(self) -> Any:
        return self.result


class _Trace:
    left_device = False

    def __init__(self, tracer: RecordingTracer, recording: Recording, variables: list[Tensor]) -> None:
        self._tracer, self._recording, self._variables = tracer, recording, variables
        position = {place_of(each): index for index, each in enumerate(variables)}
        operands = [
            number if each.source is None else position.get(place_of(each.source), each.source)
            for number, each in enumerate(recording.inputs)
        ]
        # The first line names the module after the line of Python that made it.
        body = private.module_text(recording.module()).partition("\n")[2]
        key = hashlib.sha256(f"{torch.accelerator.current_device_index()} {recording.changed} {body}".encode())
        constants = {number: each.on_host for number, each in enumerate(recording.inputs) if each.on_host is not None}
        draws = recording.generator is not None
        self._own = _Program(key.hexdigest(), operands, constants, recording.changed, draws, recording.result)

    def replay(self) -> "_Program":
        return self._own

    def run(self, replay: "_Program", *, once: bool) -> Any:
        if once:
            self._tracer.note_unreplayed(replay.key, self._variables)
        replay.executable = self._tracer.executable(replay.key, self._recording)
        return replay.run(self._variables, self._recording.kept)

    def run_unreplayed(self) -> Any:
        return self.run(self._own, once=True)


@dataclass
class _Program:
    key: str
    operands: list[int | Tensor]
    """For each input: a variable's position, or any other tensor of the device that the step reads."""
    constants: dict[int, Tensor]
    """The values of those that the step sent from the host."""
    changed: list[int]
    """The inputs that it updates. Their memory is reused for its first outputs, which are their new values."""
    draws: bool
    result: Any
    executable: Any = None

    def is_same(self, other: "_Program") -> bool:
        def same(number: int, own: int | Tensor, others: int | Tensor) -> bool:
            if number in self.constants and number in other.constants:
                return torch.allclose(self.constants[number], other.constants[number], rtol=0, atol=0, equal_nan=True)
            if isinstance(own, Tensor) and isinstance(others, Tensor):
                return place_of(own) == place_of(others)
            return type(own) is type(others) and own == others

        return self.key == other.key and all(map(same, range(len(self.operands)), self.operands, other.operands))

    def run(self, variables: list[Tensor], kept: list[Tensor] | None = None) -> Any:
        inputs = [variables[each] if isinstance(each, int) else each for each in self.operands]
        generator = private.default_generator(torch.accelerator.current_device_index())
        if self.draws:
            inputs.append(private.generator_state(generator))
        outputs = iter(private.execute(self.executable, inputs))
        for number in self.changed:
            inputs[number].data = next(outputs)
        if self.draws:
            private.set_generator_state(generator, next(outputs))
        result = with_tensors(self.result, outputs)
        for tensor, value in zip(kept or (), outputs, strict=False):
            tensor.data = value
        return result
