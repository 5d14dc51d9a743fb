"""Split each batch among all chips with torch_xla's SPMD. Weights are replicated, and XLA adds the all-reduces."""

import numpy as np
import torch
from torch import Tensor

from tpu_detection.backend.job import Job
from tpu_detection.backend.xla import private


def start() -> tuple[int, Job | None]:
    """Join the slice. Return the number of chips on all hosts, and the job if there are several hosts."""
    from torch_xla import runtime

    chips = runtime.global_runtime_device_count()
    if chips > 1 and not runtime.is_spmd():
        runtime.use_spmd()
    if runtime.process_count() == 1:
        return chips, None
    import torch_xla.distributed.xla_backend  # noqa: F401  It registers xla://, which finds the first host.

    return chips, Job("xla://", runtime.process_index(), runtime.process_count())


def is_sharding() -> bool:
    from torch_xla import runtime

    return runtime.is_spmd()


def scatter_rows(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Send each chip its rows of this host's tensors. The results have the rows of all hosts."""
    from torch_xla import runtime
    from torch_xla.distributed import spmd

    chips = runtime.global_runtime_device_count()
    mesh = spmd.Mesh(np.arange(chips), (chips,))
    specs = [
        spmd.ShardingSpec(mesh, (0, *[None] * (each.dim() - 1)), minibatch=True).xla_spec(each) for each in tensors
    ]
    return private.upload(tensors, [str(device)] * len(tensors), specs)


def own_rows(tensor: Tensor) -> Tensor:
    """Return the rows that this host's chips hold. `.cpu()` would compile each time, and involve every host."""

    from torch_xla import runtime

    private.wait_for_devices([])
    (shards,) = private.local_shards([tensor])
    if shards[0][0].shape == tensor.shape:  # XLA may give every chip all of an output, as it does of a constant.
        return shards[0][0].chunk(runtime.process_count())[runtime.process_index()]
    if len(shards[0][0]) == len(tensor):
        raise RuntimeError("An output was not split by rows, so it cannot be matched with this host's images.")
    return torch.cat([shard for shard, _ in shards])
