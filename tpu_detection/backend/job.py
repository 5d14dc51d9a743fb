"""This process's place among several that torchrun, or the package itself, has started."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from tpu_detection.backend.peers import Peers

PATIENCE = timedelta(hours=6)
"""The others wait while one process downloads a data set or scores it. One that dies is noticed at once."""
RENDEZVOUS = "TPU_DETECTION_RENDEZVOUS"
"""The variable in which the package's own launcher says where the processes meet."""


@dataclass(frozen=True)
class Job:
    address: str
    """A rendezvous of torch.distributed."""
    index: int
    count: int

    @staticmethod
    def current() -> "Job | None":
        address = os.environ.get(RENDEZVOUS) or ("MASTER_ADDR" in os.environ and "env://")
        if not (address and "RANK" in os.environ and "WORLD_SIZE" in os.environ):
            return None
        return Job(address, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    def store(self) -> dist.Store:
        """Lets the processes exchange text before they have a group."""
        return _store(self)

    def peers(self, backend: str, device: torch.device) -> Peers:
        return Peers(_group(self, backend).group_name, self.count, torch.tensor([self.index]).to(device))


@cache
def _store(job: Job) -> dist.Store:
    store, _, _ = next(dist.rendezvous(job.address, job.index, job.count, timeout=PATIENCE))
    store.set_timeout(PATIENCE)
    return dist.PrefixStore("tpu_detection", store)


@cache
def _group(job: Job, backend: str) -> dist.ProcessGroup:
    if dist.is_initialized():
        return dist.new_group(timeout=PATIENCE, backend=backend)
    dist.init_process_group(backend, timeout=PATIENCE, world_size=job.count, rank=job.index, store=job.store())
    # Otherwise TorchTPU waits for the other processes as this one exits, even if they have died.
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    assert dist.group.WORLD is not None
    return dist.group.WORLD
