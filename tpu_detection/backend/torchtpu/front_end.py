"""TorchTPU behind the interface. It runs ops one by one unless told otherwise, and has one process for each chip."""

import importlib
import itertools
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tpu_detection.backend.front_end import Counters, FrontEnd, Module, Started
from tpu_detection.backend.job import Job
from tpu_detection.backend.kernels.graph import Kernel
from tpu_detection.backend.torchtpu import private, startup
from tpu_detection.backend.torchtpu.corrections import CORRECTIONS
from tpu_detection.backend.torchtpu.tracer import RecordingTracer
from tpu_detection.backend.tracing import Tracer, new_program_folder

logger = logging.getLogger(__name__)

_torch: Any = torch
"""`torch.tpu` exists only once TorchTPU has found a chip."""


class TorchTpu(FrontEnd):
    name = "TorchTPU"
    compiles = runs_op_by_op = True
    profile_viewer = "XProf"
    _programs: Path | None = None

    def chips(self) -> int:
        """Return how many chips TorchTPU reports on this host. It loads itself with torch if it finds any."""
        is_loaded = getattr(torch.accelerator.current_accelerator(), "type", None) == "tpu"
        return private.count_chips() if is_loaded else 0

    def processes(self, name: str, asked_for: int | None, *, training: bool) -> int:
        if (count := asked_for or self.chips()) > 1 and private.is_running():
            logger.warning(
                "This process has already used the TPU, so it can drive only one of the %d chips. To use all, restart "
                "it (in a notebook, the kernel) and put nothing on the TPU yourself.",
                count,
            )
            return 1
        return count

    def start(self, name: str, job: Job | None) -> Started:
        return startup.start(job)

    def runs_on_the_cpu_backend(self) -> bool:
        return private.runs_on_the_cpu_backend()

    def run(self, kernel: Kernel, *tensors: Tensor, **settings: Any) -> Tensor:
        from tpu_detection.backend.torchtpu import graph

        return graph.run_kernel(kernel, *tensors, **settings)

    def map_rows(self, function: Callable[..., Tensor], *tensors: Tensor, **settings: Any) -> Tensor:
        from tpu_detection.backend.torchtpu import graph

        return self.run(graph.map_rows, *tensors, function=graph.name_of(function), **settings)

    def einsum(self, equation: str, first: Tensor, second: Tensor) -> Tensor:
        from tpu_detection.backend.torchtpu import graph

        return self.run(graph.einsum, first, second, equation=equation)

    def running_count(self, flags: Tensor) -> Tensor:
        """Count with JAX, since TorchTPU's own `cumsum` is a loop with one round for each element."""
        from tpu_detection.backend.torchtpu import graph

        return self.run(graph.running_count, flags)

    def computed_together(self, *tensors: Tensor) -> Sequence[Tensor]:
        return [_Barrier.apply(tensors[0])] if len(tensors) == 1 else _torch.tpu.ops.optimization_barrier(tensors)

    def max_pools(self) -> Sequence[Any]:
        return private.max_pool_ops()

    def corrections(self) -> Mapping[Any, Callable[..., Tensor]]:
        return CORRECTIONS

    def allow_backward(self, device: torch.device) -> None:
        if torch.compiler.is_dynamo_compiling():
            _correct_torch_compile()

    def move_model(self, model: Module, device: torch.device) -> Module:
        """Make the weights contiguous, like the program outputs that will replace them, and move the model."""
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            tensor.data = tensor.data.contiguous()
        return model.to(device)

    def upload(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        return [tensor.contiguous().to(device) for tensor in tensors]

    def precision(self, *, exact: bool) -> AbstractContextManager[object]:
        return _torch.tpu.precision(_torch.tpu.Precision.HIGHEST if exact else _torch.tpu.Precision.DEFAULT)

    def current_precision(self) -> Hashable:
        return private.precision()

    def tracer(
        self, function: Callable[..., Any], device: torch.device, weights: Sequence[Tensor] | None = None
    ) -> Tracer:
        # Importing JAX draws from NumPy's generator, which inside a trace would look like the step's doing.
        importlib.import_module("tpu_detection.backend.torchtpu.graph")
        return RecordingTracer(function, weights, lambda: self._programs)

    def wait(self) -> None:
        if private.is_running():
            torch.accelerator.synchronize()

    def counters(self) -> Counters:
        return Counters(*private.compiles_and_executions()) if private.is_running() else Counters()

    def program_folder(self) -> Path | None:
        self._programs = self._programs or new_program_folder()
        return self._programs

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.PrivateUse1]
        settings = _torch.tpu.profiler.TpuProfilerConfig(run_dir=folder)
        with torch.profiler.profile(activities=activities, experimental_config=settings):
            yield


@torch.compiler.assume_constant_result
def _correct_torch_compile() -> None:
    """Patch torch.compile. The decorator runs this during tracing, which is before the backward pass is set up."""
    private.compile_backward_passes_for_contiguous_inputs()


class _Barrier(torch.autograd.Function):
    """An optimisation barrier that the gradient bypasses, as it does on torch_xla."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        from tpu_detection.backend.torchtpu import graph

        return graph.run_kernel(graph.barrier, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


TORCH_TPU = TorchTpu()
