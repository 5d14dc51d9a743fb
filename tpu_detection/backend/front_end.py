"""The interface to whatever runs PyTorch on a device. Its own methods serve the CPU and GPUs, which compile nothing."""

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
    """Of all processes together."""
    job: Job | None = None
    """The processes that work together, if there are any."""
    peers: Peers | None = None
    """How they add up their tensors. Without it, the compiler does that."""


class Counters(NamedTuple):
    """What this process has done since it began."""

    compiles: int = 0
    executions: int = 0


class FrontEnd:
    name = "PyTorch"
    compiles = False
    """Whether steps run as compiled programs."""
    runs_op_by_op = False
    """Whether it would compile each op of a user's own loop apart, so that the model must trace its own passes."""
    profile_viewer = "Perfetto"

    # Starting

    def processes(self, name: str, asked_for: int | None, *, training: bool) -> int:
        """How many processes to start for this machine's chips. Asking claims none of them.

        One GPU detects as fast as the host can feed it, so only training takes all.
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
        """Whether XLA's CPU backend stands in for a chip, once the runtime has started."""
        return False

    # Kernels

    def run(self, kernel: Kernel, *tensors: Tensor, **settings: Any) -> Tensor:
        """The kernel's result, with its loops inside the program. It has no gradient."""
        return kernel(EagerGraph(tensors[0].device), *tensors, **settings)

    def map_rows(self, function: Callable[..., Tensor], *tensors: Tensor, **settings: Any) -> Tensor:
        """`function(self, *tensors, **settings)` in a loop, on one image of each chip at a time.

        The function treats rows apart, stands at the top of a module, and uses only `kernels.pooling.Products`.
        """
        return function(self, *tensors, **settings)

    def einsum(self, equation: str, first: Tensor, second: Tensor) -> Tensor:
        """One matrix product with no reshape around it, each of which is a copy on a TPU."""
        return torch.einsum(equation, first, second)

    def running_count(self, flags: Tensor) -> Tensor:
        """How many flags are set up to each place of the last axis, as int32."""
        return flags.int().cumsum(-1, dtype=torch.int32)

    def concatenate(self, arrays: list[Tensor], axis: int) -> Tensor:
        return torch.cat(arrays, axis)

    def computed_together(self, *tensors: Tensor) -> Sequence[Tensor]:
        """The compiler finishes all of these before it reads any of the results."""
        return tensors

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, weight, bias)

    def max_pools(self) -> Sequence[Any]:
        """The functions that a torch function mode sees when a model calls `F.max_pool2d`."""
        return (F.max_pool2d,)

    def corrections(self) -> Mapping[Any, Callable[..., Tensor]]:
        """Stand-ins for the torch functions that this front end gets wrong or sends to the CPU."""
        return {}

    # Steps

    def move_model(self, model: Module, device: torch.device) -> Module:
        return model.to(device)

    def upload(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        """tensors: this process's rows of a batch."""
        return [tensor.to(device) for tensor in tensors]

    def download(self, tensor: Tensor) -> Tensor:
        """This process's rows."""
        return tensor.cpu()

    def precision(self, *, exact: bool) -> AbstractContextManager[object]:
        """exact: keep a TPU from rounding the float32 operands of products to bf16."""
        return nullcontext()

    def current_precision(self) -> Hashable:
        """Tells apart the settings that a trace would freeze."""
        return None

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def tracer(
        self, function: Callable[..., Any], device: torch.device, weights: Sequence[Tensor] | None = None
    ) -> Tracer | None:
        """None if the function is simply called each time. weights: only where it `runs_op_by_op`."""
        return None

    def allow_backward(self, device: torch.device) -> None:
        """Call it before a forward pass that may be differentiated."""

    def requires_one_graph(self) -> bool:
        """Whether the caller is inside a block in which no program may run."""
        return False

    def mark_step(self) -> None:
        """Run what has been traced so far, so that the next trace starts from data."""

    def wait(self) -> None:
        """Block until the device has finished what it was given. It starts no runtime."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    # Watching

    def counters(self) -> Counters:
        return Counters()

    def fallbacks(self) -> Counter[str]:
        """How often each op has run on the CPU instead. On TorchTPU such an op is an error."""
        return Counter()

    def program_folder(self) -> Path | None:
        """A local folder that compiled programs are written to and loaded from, one a file."""
        return None

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile(on_trace_ready=torch.profiler.tensorboard_trace_handler(str(folder), "steps")):
            yield


EAGER = FrontEnd()
