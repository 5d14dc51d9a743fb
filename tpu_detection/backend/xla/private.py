"""Every private torch_xla name that the package uses. The tests check them against torch_xla 2.9."""

import sys
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

from tpu_detection.errors import InputError

_REPLAY_NAMES: list[str] = []


def _find(name: str) -> Any:
    import torch_xla

    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), torch_xla._XLAC)


def _private(name: str, *, for_replay: bool = False) -> Callable[..., Any]:
    """Return a function that looks `name` up when called, so that this module does not import torch_xla."""
    if for_replay:
        _REPLAY_NAMES.append(name)

    def call(*arguments: Any, **options: Any) -> Any:
        if (function := _find(name)) is None:
            version = sys.modules["torch_xla"].__version__
            raise InputError(f"torch_xla {version} has no {name}, which tpu_detection needs. Install torch_xla 2.9.")
        return function(*arguments, **options)

    return call


# The runtime
runtime_devices = _private("_xla_get_runtime_devices")
wait_for_devices = _private("_xla_wait_device_ops")
matmul_precision = _private("_xla_get_mat_mul_precision")
set_matmul_precision = _private("_xla_set_mat_mul_precision")
execution_is_allowed = _private("_get_allow_execution")
program_cache_exists = _private("_xla_computation_cache_is_initialized")
count_cached_programs = _private("_xla_get_num_cached_compilation_graph")
upload = _private("_xla_tensors_from_aten")
local_shards = _private("_get_local_shards")
_is_initialized = _private("_xla_runtime_is_initialized")

# Counters
_metric = _private("_xla_metric_data")
counter = _private("_xla_counter_value")
fallback_ops = _private("_get_executed_fallback_ops")

# Tracing
optimization_barrier = _private("_xla_optimization_barrier_")
lowering_context = _private("lowering.LoweringContext")
set_ir_debug = _private("_set_ir_debug")
push_scope = _private("profiler.scope_pusher")

# Reading a traced graph, and running it again
are_pending = _private("_check_tensor_need_materialization", for_replay=True)
tensor_handles = _private("_get_tensors_handle", for_replay=True)
graph_inputs = _private("_get_tensors_xla_device_data_node", for_replay=True)
graph_hash = _private("_get_graph_hash", for_replay=True)
graph_text = _private("_get_xla_tensors_text", for_replay=True)
compile_graph = _private("_xla_warm_up_cache", for_replay=True)
run_graph = _private("_run_cached_graph", for_replay=True)
compute = _private("_xla_sync_multi", for_replay=True)
rng_seed = _private("_xla_get_rng_seed", for_replay=True)
set_rng_seed = _private("_xla_set_rng_seed", for_replay=True)
seed_input_id = _private("_get_seed_info_id", for_replay=True)
seed_tensor = _private("_get_base_seed_as_tensor", for_replay=True)


@cache
def missing_for_replay() -> list[str]:
    """Return the names that replaying a step needs and this torch_xla lacks."""
    return [name for name in _REPLAY_NAMES if _find(name) is None]


def is_running() -> bool:
    """True if the runtime has started. Most other calls would start it, and claim the TPU."""
    return sys.modules.get("torch_xla") is not None and _is_initialized()


def samples(metric: str) -> int:
    data = _metric(metric)
    return data[0] if data else 0


def executions() -> int:
    return samples("ExecuteTime") + samples("ExecuteReplicatedTime")
