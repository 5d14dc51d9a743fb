"""Record a function as one graph, without running any of it.

TorchTPU builds a graph from ops on placeholders. So each tensor of the device that the function reads is swapped for
one, below autograd. The graph's inputs are found that way, whether they are weights, buffers or constants.
"""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tpu_detection.backend.torchtpu import private
from tpu_detection.backend.torchtpu.convolutions import LOWERINGS
from tpu_detection.backend.tracing import tensors_in, with_tensors, without_tensors

aten = torch.ops.aten
_TAKE_HOST_TENSORS = (aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


@dataclass
class Input:
    source: Tensor | None
    """The tensor that was read, or None for one of the function's arguments."""
    placeholder: Tensor
    value: Tensor
    """The tensor that ops get in place of the source. The function may change it in place."""
    on_host: Tensor | None = None
    """The source's values, if it is a constant that the function sent to the device."""
    is_changed: bool = False


@dataclass
class Recording:
    inputs: list[Input]
    """The graph's inputs, of which the function's arguments come first."""
    result: Any
    """The result's structure, with the class `Tensor` where each of `returned` goes."""
    returned: list[Tensor]
    kept: list[Tensor]
    """The tensors that the function stored elsewhere, such as in a cache. They need their values too."""
    generator: tuple[Tensor, Tensor] | None
    """The random generator's state before and after, if the function draws."""
    differentiable: Sequence[bool] = ()
    """True for each tensor in `returned` whose gradient is an argument of `backward`."""
    backward: "Recording | None" = None
    saved: Sequence[Tensor] = ()
    """The tensors of this graph that `backward` reads."""

    @property
    def placeholders(self) -> list[Tensor]:
        return [*(each.placeholder for each in self.inputs), *(self.generator or ())[:1]]

    @property
    def changed(self) -> list[int]:
        return [number for number, each in enumerate(self.inputs) if each.is_changed]

    @property
    def outputs(self) -> list[Tensor]:
        new_values = [self.inputs[number].value for number in self.changed]
        return [*new_values, *(self.generator or ())[1:], *self.returned, *self.saved, *self.kept]

    def module(self) -> Any:
        """Return the graph as StableHLO."""
        with private.recording():
            return private.build_module(self.outputs, self.placeholders)


def record(function: Callable[..., Any], arguments: Any, weights: Sequence[Tensor] = ()) -> Recording:
    """Record `function(*arguments)`. If `weights` are given, also record their backward pass as a second graph.

    If the function reads from the device, this raises a RuntimeError that `private.is_read_while_recording` knows.
    """
    recorder = _Recorder()
    with _recording() as generator:
        first_state = private.generator_state(generator)
        given = with_tensors(arguments, [recorder.new_input(each, None).value for each in tensors_in(arguments)])
        with recorder:
            result = function(*given)
        last_state = private.generator_state(generator)
        differentiable = [each.requires_grad and bool(weights) for each in tensors_in(result)]
        backward = _record_backward(recorder, result, weights) if any(differentiable) else None
        # Only aliases remain, so any other traced tensor that is still alive was kept by the function.
        returned, result = [recorder.stand_in(each).detach() for each in tensors_in(result)], without_tensors(result)
    states = (first_state, last_state) if first_state.data_ptr() != last_state.data_ptr() else None
    read = [each.source for each in backward.inputs if each.source is not None] if backward else []
    saved = list(filter(recorder.has_traced, read))
    return Recording(recorder.inputs, result, returned, recorder.kept(), states, differentiable, backward, saved)


def _record_backward(forward: "_Recorder", result: Any, weights: Sequence[Tensor]) -> Recording:
    recorder, outputs = _Recorder(forward), [each for each in tensors_in(result) if each.requires_grad]
    given = [recorder.new_input(each, None).value for each in outputs]
    with recorder:
        gradients = torch.autograd.grad(outputs, list(weights), given, allow_unused=True)
    returned = [recorder.stand_in(each).detach() for each in tensors_in(gradients)]
    return Recording(recorder.inputs, without_tensors(gradients), returned, [], None)


@contextmanager
def _recording() -> Iterator[torch.Generator]:
    """Enter TorchTPU's recording mode, and yield the random generator that the graph draws from."""
    with ExitStack() as stack:
        generator = private.new_traced_generator(private.default_generator(torch.accelerator.current_device_index()))
        private.use_traced_generator(generator)
        stack.callback(private.forget_traced_generators)
        stack.enter_context(private.recording())
        # That mode belongs to this thread, so the backward pass must stay on it.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # `torch.tensor(..., device=...)` then sends its values with an op that the recorder sees.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        # Autocast keeps the weights that it has cast, which must cross neither end of the graph.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The .grad attribute")  # TorchTPU's own `clone` looks at it.
        yield generator


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for tensors that are the same elements of the same storage."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class _Recorder(TorchDispatchMode):
    """Swaps each tensor that an op reads for a placeholder. A backward pass is given its `forward` recorder."""

    def __init__(self, forward: "_Recorder | None" = None) -> None:
        super().__init__()
        self._forward = forward
        self.inputs: list[Input] = []
        self._by_place: dict[tuple[Any, ...], Input] = {}
        self._by_storage: dict[torch.UntypedStorage, Input] = {}
        self._uploads: dict[tuple[Any, ...], Tensor] = forward._uploads if forward else {}
        self._traced: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._to_copy.default and args[0].is_cpu and _is_tpu(kwargs.get("device")):
            return self._upload(args[0].to(kwargs.get("dtype")), kwargs["device"])
        if func.overloadpacket in _TAKE_HOST_TENSORS and _is_tpu(device := args[0].device):
            args = pytree.tree_map_only(Tensor, lambda each: self._upload(each, device) if each.is_cpu else each, args)
        args, kwargs = pytree.tree_map_only(Tensor, self.stand_in, (args, kwargs))
        for written in _written_by(func, args, kwargs):
            if source := self._by_storage.get(written.untyped_storage()):
                source.is_changed = True
        result = LOWERINGS[func](*args, **kwargs) if func in LOWERINGS else NotImplemented
        if result is NotImplemented:
            result = func(*args, **kwargs)
        for each in tensors_in(result):
            if _is_tpu(each.device):
                self._traced.add(each.untyped_storage())
                self._made[id(each)] = each
        return result

    def has_traced(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._traced

    def stand_in(self, tensor: Tensor) -> Tensor:
        if not _is_tpu(tensor.device) or self.has_traced(tensor):
            return tensor
        if (place := place_of(tensor)) not in self._by_place:
            self._by_place[place] = found = self.new_input(tensor, tensor)
            self._by_storage[found.value.untyped_storage()], found.on_host = found, self._uploads.get(place)
        return self._by_place[place].value

    def new_input(self, like: Tensor, source: Tensor | None) -> Input:
        with torch.no_grad():
            if self._forward and self._forward.has_traced(like):  # The forward program will return it, contiguous.
                placeholder = private.placeholder(like.shape, like.dtype)
                source = None if source is None else source.detach()
            else:
                placeholder = private.placeholder_like(like).detach()
            self.inputs.append(made := Input(source, placeholder, placeholder.clone()))
        self._traced.add(made.value.untyped_storage())
        return made

    def kept(self) -> list[Tensor]:
        """Return the traced tensors that something still refers to."""
        own = {id(each.value) for each in self.inputs}
        if set(self._made) - own:
            gc.collect()
        return [each for key, each in self._made.items() if key not in own]

    def _upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Upload a constant as an input of the graph, so that other values need no new program."""
        values = tensor.detach().clone(memory_format=torch.contiguous_format)
        uploaded = values.to(device)
        self._uploads[place_of(uploaded)] = values
        return uploaded


def _is_tpu(device: torch.device | None) -> bool:
    return device is not None and device.type == "tpu"


def _written_by(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if func is aten.native_batch_norm.default:  # Its schema does not say that it updates the running statistics.
        return tensors_in(args[3:5]) if args[5] else []
    if not func._schema.is_mutable:
        return []
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(each.name) for each in func._schema.arguments if each.is_write])
