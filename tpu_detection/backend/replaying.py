"""Decide when a traced step can be replayed, and when it must be traced again."""

import logging
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tpu_detection.backend import front_end_of, host_state
from tpu_detection.backend.tracing import Replay, Trace, Tracer, tensors_in
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

_TRACES_BEFORE_A_WARNING = 3


@dataclass
class _CachedReplay:
    replay: Replay
    calls: int = 0


class Replayer:
    """Traces a function once for each set of shapes, and then runs the compiled graph directly.

    function: takes and returns pytrees of tensors, and may change the tensors of `state` in place.
    model: the modules that it runs. When an attribute of one changes, the function is traced again.
    weights: in a user's own loop, the tensors that need gradients. The state then keeps its storage, since the user
    may hold views and copies of it.

    A function that depends on the host is traced in every call, with a warning. That is noticed at once if it leaves
    the device, draws from a global generator or changes an attribute. To find any other cause, the second, fourth,
    eighth call and so on are traced again and compared with the first. TPU_DETECTION_REPLAY=0 traces every call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        state: Sequence[Tensor],
        device: torch.device,
        model: nn.Module | None = None,
        weights: Sequence[Tensor] | None = None,
    ) -> None:
        self._function, self._state, self.device, self._model = function, list(state), device, model
        self._front_end = front_end_of(device)
        self._tracer = self._front_end.tracer(function, device, weights)
        self._cache: dict[Hashable, _CachedReplay] = {}
        self._attributes: dict[tuple[str, str], Hashable] = {}
        self._unreplayable_traces = 0
        self._varies = False

    def __call__(self, *arguments: Any) -> Any:
        if (tracer := self._tracer) is None:
            result = self._function(*arguments)
            self._front_end.mark_step()
            return result

        variables = [*tensors_in(arguments), *self._state]
        tracer.prepare(variables)
        if os.environ.get("TPU_DETECTION_REPLAY") == "0":
            return tracer.trace(arguments, variables).run_unreplayed()
        leaves = pytree.tree_leaves(arguments)
        shapes = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if (attributes := host_state.attributes(self._model)) != self._attributes:
            self._cache, self._attributes = {}, attributes
        if (kept := self._cache.get(shapes)) and (kept.calls + 1).bit_count() > 1:
            kept.calls += 1
            return kept.replay.run(variables)
        return self._trace(tracer, arguments, shapes, variables)

    def _trace(self, tracer: Tracer, arguments: Any, shapes: Hashable, variables: list[Tensor]) -> Any:
        generators = host_state.random_states()
        trace = tracer.trace(arguments, variables)
        attribute = host_state.first_change(self._attributes, host_state.attributes(self._model))
        generator = host_state.first_change(generators, host_state.random_states())
        earlier = self._cache.pop(shapes, None)

        if attribute and self._unreplayable_traces:  # A single change may only have filled a cache.
            return self._run_unreplayed(trace, f"changes the attribute {'.'.join(('model', *filter(None, attribute)))}")
        if trace.left_device:
            return self._run_unreplayed(trace, "reads a value from the device, or has an op that falls back")
        if self._varies:
            return self._run_unreplayed(trace, "depends on a Python value that changes")

        replay = trace.replay()
        if attribute or generator:
            self._count_unreplayable(f"draws from {generator}")
            return trace.run(replay, once=True)
        if earlier and not replay.is_same(earlier.replay):
            self._varies, self._unreplayable_traces = True, _TRACES_BEFORE_A_WARNING - 1
            stale = f" (up to {counted(earlier.calls // 2, 'call')} used a stale value)" if earlier.calls > 2 else ""
            self._count_unreplayable(f"depends on a Python value that changes{stale}")
            return trace.run(replay, once=True)
        self._cache[shapes] = kept = earlier or _CachedReplay(replay)
        self._unreplayable_traces = 0
        kept.calls += 1
        return trace.run(kept.replay, once=False)

    def _run_unreplayed(self, trace: Trace, reason: str) -> Any:
        self._count_unreplayable(reason)
        return trace.run_unreplayed()

    def _count_unreplayable(self, reason: str) -> None:
        self._unreplayable_traces += 1
        if self._unreplayable_traces == _TRACES_BEFORE_A_WARNING:
            logger.warning(
                "The step %s. So it is traced anew in every call, which is slower than a replay. Keep such values in "
                "buffers, and draw random numbers on the device.",
                reason,
            )
