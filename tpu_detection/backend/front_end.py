"""The interface to whatever runs PyTorch on a device. The base class serves CPUs and GPUs, which compile nothing."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpu_detection.backend.job import Job
from tpu_detection.backend.kernels.eager import EagerGraph
from tpu_detection.backend.kernels.graph import Kernel
from tpu_detection.backend.peers import Peers
from tpu_detection.backend.tracing import Tracer
from tpu_detection.errors import InputError

Module = TypeVar("Module", bound=nn.Module)


class Started(NamedTuple):
    name: str
    """tpu, xla, cpu or cuda, as the runtime reports it."""
    device: torch.device
    chips: int = 1
    """The number of chips of all processes together."""
    job: Job | None = None
    """The processes that work together, if there are any."""
    peers: Peers | None = None
    """The group in which the processes all-reduce their tensors. If None, the compiler adds the all-reduces."""


class Counters(NamedTuple):
    """What this process has done since it began."""

    compiles: int = 0
    executions: int = 0


class FrontEnd:
    name = "PyTorch"
    compiles = False
    """True if steps run as compiled programs."""
    runs_op_by_op = False
    """True if it would compile each op of a user's own loop separately, so that the model must trace itself."""
    profile_viewer = "Perfetto"

    # Starting

    def processes(self, name: str, asked_for: int | None, *, training: bool) -> int:
        """Return how many processes to start for this machine's chips, without claiming any chip.

        One GPU detects as fast as the host can feed it, so only training uses all GPUs.
        """
        return asked_for or (torch.cuda.device_count() if name == "cuda" and training else 1)

    def start(self, name: str, job: Job | None) -> Started:
        """Claim the device that the user calls `name`, and join the job's other processes."""
        if name == "cuda" and not torch.cuda.is_available():
            raise InputError("PyTorch finds no CUDA GPU. Check the driver with nvidia-smi, or choose the device cpu.")
        if job is None:
            return Started(name, torch.device(name))
        if name == "cuda":
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        device = torch.device(name)
        return Started(name, device, job.count, job, job.peers("nccl" if name == "cuda" else "gloo", device))

    def runs_on_the_cpu_backend(self) -> bool:
        """True if XLA's CPU backend stands in for a chip. Call it after the runtime has started."""
        return False

    # Kernels

    def run(self, kernel: Kernel, *tensors: Tensor, **settings: Any) -> Tensor:
        """Run a kernel, with its loops inside the compiled program. The result has no gradient."""
        return kernel(EagerGraph(tensors[0].device), *tensors, **settings)

    def map_rows(self, function: Callable[..., Tensor], *tensors: Tensor, **settings: Any) -> Tensor:
        """Compute `function(self, *tensors, **settings)` in a loop, on one image of each chip at a time.

        `function` must be defined at module level, handle each image independently, and use only `pooling.MatmulOps`.
        """
        return function(self, *tensors, **settings)

    def einsum(self, equation: str, first: Tensor, second: Tensor) -> Tensor:
        """Compute an einsum as one matmul with no reshapes around it, since a reshape is a copy on a TPU."""
        return torch.einsum(equation, first, second)

    def running_count(self, flags: Tensor) -> Tensor:
        """Return the cumulative sum of boolean flags along the last axis, as int32."""
        return flags.int().cumsum(-1, dtype=torch.int32)

    def concatenate(self, arrays: list[Tensor], axis: int) -> Tensor:
        return torch.cat(arrays, axis)

    def computed_together(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Pass the tensors through a barrier, so that all are computed before any of them is read."""
        return tensors

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, weight, bias)

    def max_pools(self) -> Sequence[Any]:
        """Return the functions that a torch function mode sees when a model calls `F.max_pool2d`."""
        return (F.max_pool2d,)

    def corrections(self) -> Mapping[Any, Callable[..., Tensor]]:
        """Return replacements for the torch functions that this front end gets wrong or runs on the CPU."""
        return {}

    # Steps

    def move_model(self, model: Module, device: torch.device) -> Module:
        return model.to(device)

    def upload(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        """Move tensors that hold this process's rows of a batch to the device."""
        return [tensor.to(device) for tensor in tensors]

    def download(self, tensor: Tensor) -> Tensor:
        """Return this process's rows of a tensor, on the CPU."""
        return tensor.cpu()

    def precision(self, *, exact: bool) -> AbstractContextManager[object]:
        """Return a context in which, if `exact`, a TPU does not round the float32 operands of matmuls to bf16."""
        return nullcontext()

    def current_precision(self) -> Hashable:
        """Return a key for the current precision settings, which a trace would freeze."""
        return None

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def tracer(
        self, function: Callable[..., Any], device: torch.device, weights: Sequence[Tensor] | None = None
    ) -> Tracer | None:
        """Return a tracer, or None if `function` is simply called each time. `weights` is for `runs_op_by_op`."""
        return None

    def allow_backward(self, device: torch.device) -> None:
        """Prepare autograd for the device. Call it before a forward pass that may be differentiated."""

    def requires_one_graph(self) -> bool:
        """True if the caller is inside a block in which no program may run."""
        return False

    def mark_step(self) -> None:
        """Run what has been traced so far, so that the next trace starts from data."""

    def wait(self) -> None:
        """Block until the device has finished its queued work. This never starts a runtime."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    # Watching

    def counters(self) -> Counters:
        return Counters()

    def fallbacks(self) -> Counter[str]:
        """Return how often each op has fallen back to the CPU. TorchTPU raises an error instead."""
        return Counter()

    def program_folder(self) -> Path | None:
        """Return the local folder that caches compiled programs, one per file, or None if there is no cache."""
        return None

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile(on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder), "steps")):
            yield


EAGER = FrontEnd()
