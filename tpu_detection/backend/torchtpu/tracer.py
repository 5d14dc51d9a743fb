"""Compile a recorded step as one program that updates its state in place, and run it again and again."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tpu_detection.backend.torchtpu import private
from tpu_detection.backend.torchtpu.recorder import Recording, place_of, record
from tpu_detection.backend.tracing import tensors_in, with_tensors

logger = logging.getLogger(__name__)

_MOST_COMPILES = 3
"""A step that cannot be replayed runs op by op after this many compiles for one set of shapes."""


class RecordingTracer:
    """Records and compiles a function. `programs` returns the folder that caches programs, if there is one."""

    def __init__(
        self, function: Callable[..., Any], weights: Sequence[Tensor] | None, programs: Callable[[], Path | None]
    ) -> None:
        self._function, self.weights, self._programs = function, weights or (), programs
        self.donates = weights is None
        """True if a program may reuse the memory of the state that it changes."""
        self._executables: dict[str, Any] = {}
        self._unreplayed: dict[tuple[torch.Size, ...], set[str]] = {}
        self._runs_op_by_op = False

    def prepare(self, variables: list[Tensor]) -> None:
        pass

    def trace(self, arguments: Any, variables: list[Tensor]) -> "_Trace | _OpByOp":
        if not self._runs_op_by_op:
            try:
                return _Trace(self, record(self._function, arguments, self.weights), variables)
            except RuntimeError as error:
                if not private.is_read_while_recording(error):
                    raise
                self._runs_op_by_op = True
        with private.fusing(), torch.autograd.set_multithreading_enabled(False):
            return _OpByOp(self._function(*arguments))

    def note_unreplayed(self, key: str, variables: list[Tensor]) -> None:
        """Count a program that ran once. If a Python number keeps causing new ones, running op by op costs far less."""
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
        donated = recording.changed if self.donates else []
        executable = private.compile_graph(recording.outputs, recording.placeholders, donated)
        if folder := self._programs():
            with suppress(OSError, RuntimeError):  # A failure costs only a compile after a restart.
                (folder / key).write_bytes(private.serialize(executable))
        return executable


class _OpByOp:
    """A call that has already run, in many programs."""

    left_device = True

    def __init__(self, result: Any) -> None:
        self._result = result

    def replay(self) -> Any:
        raise RuntimeError("A call that left the device has no replay.")

    def run(self, replay: Any, *, once: bool) -> Any:
        return self._result

    def run_unreplayed(self) -> Any:
        return self._result


class _Trace:
    left_device = False

    def __init__(self, tracer: RecordingTracer, recording: Recording, variables: list[Tensor]) -> None:
        self._tracer, self._kept, self._variables = tracer, recording.kept, variables
        self._own = _Step(tracer, recording, variables)

    def replay(self) -> "_Step":
        return self._own

    def run(self, replay: "_Step", *, once: bool) -> Any:
        if once:
            self._tracer.note_unreplayed(replay.forward.key, self._variables)
        return replay.run(self._variables, self._kept)

    def run_unreplayed(self) -> Any:
        return self.run(self._own, once=True)


class _Step:
    """One program, and a second for its backward pass if the caller differentiates it."""

    def __init__(self, tracer: RecordingTracer, recording: Recording, variables: list[Tensor]) -> None:
        self.forward, self.backward = _Program(tracer, recording, _positions(variables)), None
        self.weights, self.differentiable = tracer.weights, recording.differentiable
        if recording.backward:
            others = _positions([*recording.saved, *variables], start=sum(recording.differentiable))
            self.backward = _Program(tracer, recording.backward, others)

    def is_same(self, other: "_Step") -> bool:
        if self.backward is None or other.backward is None:
            return self.backward is other.backward and self.forward.is_same(other.forward)
        return self.forward.is_same(other.forward) and self.backward.is_same(other.backward)

    def run(self, variables: list[Tensor], kept: Sequence[Tensor] = ()) -> Any:
        if self.backward is None:
            return self.forward.run(variables, kept)[0]
        return with_tensors(self.forward.result, _Differentiated.apply(self, variables, kept, *self.weights))


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, variables: list[Tensor], kept: Sequence[Tensor], *weights: Tensor) -> Any:
        result, saved = step.forward.run(variables, kept)
        outputs = tensors_in(result)
        ctx.step, ctx.variables, ctx.saved_count = step, variables, len(saved)
        ctx.save_for_backward(*saved, *weights)  # With the weights, so that autograd notices if they change.
        ctx.mark_non_differentiable(
            *(each for each, flag in zip(outputs, step.differentiable, strict=True) if not flag)
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        given = [each.contiguous() for each, flag in zip(gradients, ctx.step.differentiable, strict=True) if flag]
        found, _ = ctx.step.backward.run([*given, *ctx.saved_tensors[: ctx.saved_count], *ctx.variables])
        return None, None, None, *found


class _Program:
    """A compiled recording. `positions` maps a tensor's `place_of` to its index in the list that `run` takes."""

    def __init__(self, tracer: RecordingTracer, recording: Recording, positions: Mapping[Any, int]) -> None:
        inputs = list(enumerate(recording.inputs))
        self._operands: list[int | Tensor] = [
            number if each.source is None else positions.get(place_of(each.source), each.source)
            for number, each in inputs
        ]
        """The source of each input: an index in that list, or any other device tensor that the step reads."""
        self._constants = {number: each.on_host for number, each in inputs if each.on_host is not None}
        self._changed, self._draws = recording.changed, recording.generator is not None
        self.result, self._saved_count = recording.result, len(recording.saved)
        # The first line names the module after the line of Python that made it.
        body = private.module_text(recording.module()).partition("\n")[2]
        self._donates = tracer.donates
        self.key = hashlib.sha256(f"{private.chip_kind()} {self._donates} {self._changed} {body}".encode()).hexdigest()
        self._executable = partial(tracer.executable, self.key, recording)

    def is_same(self, other: "_Program") -> bool:
        def same(number: int, own: int | Tensor, others: int | Tensor) -> bool:
            if number in self._constants and number in other._constants:
                return torch.allclose(self._constants[number], other._constants[number], 0, 0, equal_nan=True)
            if isinstance(own, Tensor) and isinstance(others, Tensor):
                return place_of(own) == place_of(others)
            return isinstance(own, int) and isinstance(others, int) and own == others

        return self.key == other.key and all(map(same, range(len(self._operands)), self._operands, other._operands))

    def run(self, variables: list[Tensor], kept: Sequence[Tensor] = ()) -> tuple[Any, list[Tensor]]:
        """Run the program on `variables`, arguments first. Return the result and what the backward pass reads."""
        inputs = [variables[each] if isinstance(each, int) else each for each in self._operands]
        generator = private.default_generator(torch.accelerator.current_device_index())
        if self._draws:
            inputs.append(private.generator_state(generator))
        outputs = iter(private.execute(self._executable(), inputs))
        for number in self._changed:
            if self._donates:
                inputs[number].data = next(outputs)
            else:
                inputs[number].data.copy_(next(outputs))
        if self._draws:
            private.set_generator_state(generator, next(outputs))
        result, saved = with_tensors(self.result, outputs), [next(outputs) for _ in range(self._saved_count)]
        for tensor, value in zip(kept, outputs, strict=False):
            tensor.data = value
        return result, saved


def _positions(tensors: Sequence[Tensor], start: int = 0) -> dict[Any, int]:
    return {place_of(each): index for index, each in enumerate(tensors, start)}
