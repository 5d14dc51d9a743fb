"""torch_xla behind the interface. It traces every op lazily, and drives all of a host's chips from one process."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend.front_end import Counters, FrontEnd, Module, Started
from tpu_detection.backend.job import Job
from tpu_detection.backend.kernels.graph import Kernel
from tpu_detection.backend.tracing import Tracer, new_program_folder
from tpu_detection.backend.xla import autograd, corrections, cpu_matmuls, private, sharding, startup
from tpu_detection.backend.xla.tracer import LazyTracer

# A user's own .item() raises this counter. It is a read, not an op without a lowering.
_READ = "aten::_local_scalar_dense"
_CACHE_VARIABLE = "XLA_PERSISTENT_CACHE_PATH"


class TorchXla(FrontEnd):
    name = "torch_xla"
    compiles = True
    profile_viewer = "XProf"
    _programs: Path | None = None

    def processes(self, name: str, asked_for: int | None, *, training: bool) -> int:
        return 1

    def start(self, name: str, job: Job | None) -> Started:
        """Start the runtime. The hosts of a slice find one another through it, so `job` is not needed."""
        started = startup.start(name)
        if started.name == "tpu":
            self.keep_programs()
        self.allow_backward(started.device)
        return started

    def runs_on_the_cpu_backend(self) -> bool:
        return startup.running_backend() == "xla"

    def keep_programs(self) -> None:
        """Turn on the program cache, unless the user has set one up. Call it before the first compile."""
        if _CACHE_VARIABLE in os.environ or private.program_cache_exists() or not (folder := new_program_folder()):
            return
        os.environ[_CACHE_VARIABLE] = str(folder)
        try:
            private.count_cached_programs()  # This makes the cache, which reads the variable once.
        finally:
            del os.environ[_CACHE_VARIABLE]
        self._programs = folder

    def run(self, kernel: Kernel, *tensors: Tensor, **settings: Any) -> Tensor:
        from tpu_detection.backend.xla.graph import as_op

        return as_op(kernel)(*tensors, **settings)

    def map_rows(self, function: Callable[..., Tensor], *tensors: Tensor, **settings: Any) -> Tensor:
        from tpu_detection.backend.xla.row_loop import map_rows

        return map_rows(function, *tensors, **settings)

    def computed_together(self, *tensors: Tensor) -> Sequence[Tensor]:
        copies = [tensor.clone() for tensor in tensors]
        private.optimization_barrier(copies)
        return copies

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return cpu_matmuls.linear(input, weight, bias)

    def corrections(self) -> Mapping[Any, Callable[..., Tensor]]:
        return {F.avg_pool2d: corrections.average_pool, F.batch_norm: corrections.batch_norm}

    def move_model(self, model: Module, device: torch.device) -> Module:
        """Move the model and upload its scalar buffers directly. torch_xla would compile a program to make them."""
        scalars = {name: buffer for name, buffer in model.named_buffers() if buffer.dim() == 0 and buffer.is_cpu}
        model.to(device)
        if scalars:
            uploaded = private.upload(list(scalars.values()), [str(device)] * len(scalars))
            for name, value in zip(scalars, uploaded, strict=True):
                model.get_buffer(name).data = value
        return model

    def upload(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        return sharding.scatter_rows(tensors, device) if sharding.is_sharding() else super().upload(tensors, device)

    def download(self, tensor: Tensor) -> Tensor:
        return sharding.own_rows(tensor) if sharding.is_sharding() else tensor.cpu()

    @contextmanager
    def precision(self, *, exact: bool) -> Iterator[None]:
        """Set the precision that XLA compiles with. The call is private, as the public one logs a warning each time."""
        earlier = private.matmul_precision()
        private.set_matmul_precision("highest" if exact else "default")
        try:
            yield
        finally:
            private.set_matmul_precision(earlier)

    def seed(self, seed: int) -> None:
        import torch_xla

        torch.manual_seed(seed)
        torch_xla.manual_seed(seed)

    def tracer(
        self, function: Callable[..., Any], device: torch.device, weights: Sequence[Tensor] | None = None
    ) -> Tracer | None:
        if missing := private.missing_for_replay():
            warnings.warn(f"This torch_xla has no {missing[0]}, so every step is traced, which is slow.", stacklevel=1)
            return None
        return LazyTracer(function, device)

    def allow_backward(self, device: torch.device) -> None:
        autograd.allow_backward(device)

    def requires_one_graph(self) -> bool:
        return not private.execution_is_allowed()

    def mark_step(self) -> None:
        import torch_xla

        torch_xla.sync()

    def wait(self) -> None:
        if private.is_running():
            private.wait_for_devices([])

    def counters(self) -> Counters:
        return Counters(private.samples("CompileTime"), private.executions())

    def fallbacks(self) -> Counter[str]:
        return Counter({op: private.counter(op) for op in private.fallback_ops() if op != _READ})

    def program_folder(self) -> Path | None:
        return self._programs

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        from torch_xla.debug import profiler

        profiler.start_trace(folder)
        try:
            yield
        finally:
            profiler.stop_trace()


TORCH_XLA = TorchXla()
