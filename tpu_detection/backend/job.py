"""This process's rank among the processes that torchrun, or the package itself, has started."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from tpu_detection.backend.peers import Peers

TIMEOUT = timedelta(hours=6)
"""This is long, as all wait while one process downloads or scores a data set. A dead process is noticed at once."""
RENDEZVOUS = "TPU_DETECTION_RENDEZVOUS"
"""The environment variable in which the package's own launcher passes the rendezvous address."""


@dataclass(frozen=True)
class Job:
    address: str
    """An `init_method` of torch.distributed."""
    index: int
    count: int

    @staticmethod
    def current() -> "Job | None":
        address = os.environ.get(RENDEZVOUS) or ("MASTER_ADDR" in os.environ and "env://")
        if not (address and "RANK" in os.environ and "WORLD_SIZE" in os.environ):
            return None
        return Job(address, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    def store(self) -> dist.Store:
        """Return a key-value store, through which the processes can exchange text before they have a group."""
        return _store(self)

    def peers(self, backend: str, device: torch.device) -> Peers:
        return Peers(_group(self, backend).group_name, self.count, torch.tensor([self.index]).to(device))


@cache
def _store(job: Job) -> dist.Store:
    store, _, _ = next(dist.rendezvous(job.address, job.index, job.count, timeout=TIMEOUT))
    store.set_timeout(TIMEOUT)
    return dist.PrefixStore("tpu_detection", store)


@cache
def _group(job: Job, backend: str) -> dist.ProcessGroup:
    if dist.is_initialized():
        return dist.new_group(timeout=TIMEOUT, backend=backend)
    dist.init_process_group(backend, timeout=TIMEOUT, world_size=job.count, rank=job.index, store=job.store())
    # Otherwise TorchTPU waits for the other processes as this one exits, even if they have died.
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    assert dist.group.WORLD is not None
    return dist.group.WORLD
