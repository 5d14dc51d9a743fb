"""Count the matmul work of the program that a TPU gets, without XLA.

The step's Python runs with a TPU's kernels on tensors that have shapes but no values. A test checks the count against
the StableHLO that torch_xla traces.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from tpu_detection.backend import static_on_cpu
from tpu_detection.backend.tracing import tensors_in
from tpu_detection.core.step_parts import observe_parts

Work = Counter[str]
"""The multiply-adds of each stage."""

_FIRST_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
"""The position of each matmul's left factor among its arguments."""


@contextmanager
def without_values() -> Iterator[None]:
    """Give the CPU a TPU's kernels, and let every op return a tensor that takes no memory.

    A library may keep such a tensor in a cache, so do this in a process that will not train.
    """
    with static_on_cpu(), FakeTensorMode(allow_non_fake_inputs=True), sdpa_kernel(SDPBackend.MATH):
        yield


def count_matmuls(function: Callable[[], Any]) -> tuple[Work, Any]:
    """Return the work in matmuls and convolutions that the result of `function` depends on, and that result."""
    with _Counting() as counting, observe_parts(counting.stage):
        result = function()
    needed, work = counting.behind(result), Work()
    for number, (stage, count) in enumerate(counting.matmuls):
        if needed >> number & 1:
            work[stage] += count
    return work, result


class _Counting(TorchDispatchMode):
    """Follows which matmuls each tensor depends on, since XLA drops the others, such as those that a rewrite redoes."""

    def __init__(self) -> None:
        super().__init__()
        self.matmuls: list[tuple[str, int]] = []
        self._sources: dict[torch.UntypedStorage, int] = defaultdict(int)
        """Has a bit for each of `matmuls`. The key is the storage, so that a write to a view reaches its base."""
        self._open = ["other"]
        self._nodes: list[tuple[range, str]] = []
        """The numbers of the autograd nodes that each stage made. Inner stages come first."""

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        first = torch.autograd._get_sequence_nr()
        self._open.append(name)
        yield
        self._nodes.append((range(first, torch.autograd._get_sequence_nr()), self._open.pop()))

    def behind(self, tensors: Any) -> int:
        sources = 0
        for each in tensors_in(tensors):
            sources |= self._sources[each.untyped_storage()]
        return sources

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not (outputs := tensors_in(result)) or name.startswith("new_") or name.endswith("_like"):
            return result  # These read only a shape.
        sources = self.behind([args, kwargs])
        for output in outputs:
            own = 0
            if count := _multiply_adds(name, args, output, result):
                own = 1 << len(self.matmuls)
                self.matmuls.append((self._current_stage(), count))
            self._sources[output.untyped_storage()] |= sources | own
        return result

    def _current_stage(self) -> str:
        node: Any = torch._C._current_autograd_node()
        if node is None:
            return self._open[-1]
        return next((name for numbers, name in self._nodes if node._sequence_nr() in numbers), "other")


def _multiply_adds(op: str, arguments: Any, output: Tensor, all_outputs: Any) -> int:
    if op in _FIRST_FACTOR:
        return output.numel() * arguments[_FIRST_FACTOR[op]].shape[-1]
    if op == "convolution":
        _, weight, _, strides, _, _, is_transposed, *_ = arguments
        return _convolving(output, weight, strides if is_transposed else ())
    if op == "convolution_backward":
        gradient, features, weight, _, strides, _, _, is_transposed, *_ = arguments
        if output is all_outputs[0]:
            return _convolving(output, weight, () if is_transposed else strides)
        if output is all_outputs[1]:
            return _convolving(features if is_transposed else gradient, weight, ())
    return 0


def _convolving(output: Tensor, weight: Tensor, spread: Sequence[int]) -> int:
    """Return a convolution's work. The zeros that `spread` its input out along each axis need none."""
    spread = [*spread] * (output.dim() - 2) if len(spread) == 1 else spread
    return output.numel() * weight.numel() // output.shape[1] // math.prod(spread)
