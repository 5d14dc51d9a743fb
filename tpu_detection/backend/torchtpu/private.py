"""Every private TorchTPU name that the package uses. The tests check them against TorchTPU 0.2."""

import pkgutil
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any

import torch
from torch._functorch.aot_autograd import make_boxed_func

from tpu_detection.errors import InputError

_COMPILE = "compile.tpu_torch_compile:"
_DEVICE = "device._device_ops_backend:"
NAMES: list[str] = []


@cache
def hide_api_warnings() -> None:
    """Hide the warnings about this package's experimental calls, which the user can do nothing about."""
    warnings.filterwarnings("ignore", "<TorchTpu/ApiStage/", module=r"tpu_detection\.|contextlib|torch\.random")


@cache
def find(name: str) -> Any:
    hide_api_warnings()
    try:
        return pkgutil.resolve_name(f"torch_tpu._internal.{name}")
    except (ImportError, AttributeError) as error:
        raise InputError(
            f'This TorchTPU has no {name}, which tpu_detection needs. Run: pip install "torch-tpu==0.2.*"'
        ) from error


def _private(name: str) -> Callable[..., Any]:
    """Return a function that looks `name` up when called, so that this module does not import TorchTPU."""
    NAMES.append(name)
    return lambda *arguments, **options: find(name)(*arguments, **options)


# The runtime
count_chips = _private("utils.hardware:get_tpu_device_count")
_is_initialized = _private(_DEVICE + "_is_initialized")
_cache_stats = _private(_DEVICE + "_get_cache_stats")
_set_eager_mode = _private("execution_mode:set_eager_mode")
_device_attributes = _private(_DEVICE + "_get_local_device_attributes")
precision = _private("precision.precision_impl:_get_precision")

# Tracing
placeholder = _private(_COMPILE + "placeholder")
placeholder_like = _private(_COMPILE + "placeholder_like")
build_module = _private(_COMPILE + "build_mlir")
module_text = _private(_COMPILE + "serialize_mlir_text")
module_bytecode = _private(_COMPILE + "serialize_mlir_portable_artifact")

# Random numbers
default_generator = _private(_DEVICE + "get_eager_default_generator")
generator_state = _private(_COMPILE + "get_device_state_tensor")
set_generator_state = _private(_COMPILE + "set_device_state_tensor")
new_traced_generator = _private(_COMPILE + "make_export_mode_device_generator")
use_traced_generator = _private(_COMPILE + "set_export_mode_default_device_generator")
forget_traced_generators = _private(_COMPILE + "clear_export_mode_default_device_generators")

# Programs
_compile = _private(_COMPILE + "traverse_and_compile")
_execute = _private(_COMPILE + "execute")
serialize = _private(_COMPILE + "serialize_executable")
deserialize = _private(_COMPILE + "load_serialized_executable")

_uncounted: Counter[str] = Counter()


def is_running() -> bool:
    """True if the runtime has started. Most other calls would start it, and claim the chip."""
    return sys.modules.get("torch_tpu") is not None and _is_initialized()


def chip_kind() -> str:
    return _device_attributes()["device_kind"]


def runs_on_the_cpu_backend() -> bool:
    return chip_kind() == "cpu"


def recording() -> AbstractContextManager[object]:
    """Return a context in which ops only extend a graph, as they do while torch.compile lowers one."""
    return _set_eager_mode(find("execution_mode:EagerMode._INTERNAL_COMPILE_FX_GRAPH"))


def fusing() -> AbstractContextManager[object]:
    """Return a context in which ops are fused into larger programs, and do not run one by one."""
    return _set_eager_mode(find("execution_mode:EagerMode.DEFER_AND_FUSE"))


def max_pool_ops() -> tuple[Any, Any]:
    """Return the ops that TorchTPU replaces `F.max_pool2d` with. Under torch.compile a mode sees the backward too."""
    return torch.ops.tpu._max_pool2d, torch.ops.tpu._max_pool2d_backward


def is_read_while_recording(error: RuntimeError) -> bool:
    return "during an FX trace" in str(error) or "placeholder tensor" in str(error)


def compile_graph(outputs: list[Any], inputs: list[Any], donated: list[int]) -> Any:
    _uncounted["lookups"] += 1
    with recording():
        return _compile(outputs, inputs, donated_inputs=donated).executable


def execute(executable: Any, inputs: list[Any]) -> list[Any]:
    _uncounted["executions"] += 1
    return _execute(executable, inputs)


def compiles_and_executions() -> tuple[int, int]:
    """Derive both counts from TorchTPU's cache lookups: one per run of an eager program, and one per compiled one."""
    _count_torch_compile()
    stats = _cache_stats()
    return stats.num_compilations, stats.num_cache_reqs - _uncounted["lookups"] + _uncounted["executions"]


@cache
def _count_torch_compile() -> None:
    def counted(method: Callable[..., Any], kind: str) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            _uncounted[kind] += 1
            return method(*arguments, **options)

        return call

    compiler = find("compile.compiler:StaticCompiler")
    program = find("compile.torch_tpu_compiled_executable:TorchTpuCompiledExecutable")
    compiler._compile, program.__call__ = counted(compiler._compile, "lookups"), counted(program.__call__, "executions")


@cache
def compile_backward_passes_for_contiguous_inputs() -> None:
    """Patch TorchTPU's torch.compile back end, whose gradients are wrong if the forward pass saved a strided view."""
    backend = find("compile._backend:TpuBackend")
    compile_pass = backend._compile_graph_module

    def on_tensors(function: Callable[[torch.Tensor], torch.Tensor], values: list[Any]) -> list[Any]:
        return [function(each) if isinstance(each, torch.Tensor) else each for each in values]

    @wraps(compile_pass)
    def corrected(self: Any, compiler: Any, is_forward: bool, *arguments: Any) -> Any:
        if is_forward:
            return compile_pass(self, compiler, is_forward, *arguments)
        *settings, examples = arguments
        examples = on_tensors(lambda each: each.clone(memory_format=torch.contiguous_format), examples)
        program = compile_pass(self, compiler, is_forward, *settings, examples)
        return make_boxed_func(lambda *inputs: program(on_tensors(torch.Tensor.contiguous, list(inputs))))

    backend._compile_graph_module = corrected
