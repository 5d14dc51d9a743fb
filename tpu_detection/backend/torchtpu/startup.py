"""Start TorchTPU's runtime, alone or as one of a job's processes. Each process drives one chip."""

import json
import os

import torch

from tpu_detection.backend.front_end import Started
from tpu_detection.backend.job import Job
from tpu_detection.backend.torchtpu import private
from tpu_detection.errors import InputError
from tpu_detection.extras import require_extra
from tpu_detection.machine.environment import explaining_a_busy_tpu, restoring_variables
from tpu_detection.wording import counted

_SHARED = ("TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY", "TORCH_TPU_XPROF_SESSION_ID")
"""The variables on which all processes of a job must agree."""


def start(job: Job | None) -> Started:
    require_extra("torchtpu", "Running NMS and matching on TorchTPU", "jax")
    private.hide_api_warnings()
    device = torch.device("tpu")
    with explaining_a_busy_tpu():
        if job is None:
            _require_all_hosts(1)
            torch.accelerator.current_device_index()  # This claims the chip.
            return Started("tpu", device)
        if not private.is_running():
            _agree_on_the_slice(job)
        return Started("tpu", device, job.count, job, job.peers("tpu_dist", device))


def _agree_on_the_slice(job: Job) -> None:
    """Set the variables that TorchTPU expects from its launcher, since a plain torchrun does not set them."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", job.count))
    hosts = job.count // local
    _require_all_hosts(hosts)
    if all(name in os.environ for name in _SHARED[:2]):
        return
    if hosts > 1 and "TORCH_TPU_TOPOLOGY" not in os.environ:
        raise InputError("On several hosts, set TORCH_TPU_TOPOLOGY to the whole slice's shape, such as 4,4,1.")
    if job.index == 0:
        with restoring_variables():
            try:
                torch.tpu.distributed.set_tpu_launch_env(nnodes=hosts, nproc_per_node=local)  # type: ignore[attr-defined]
                job.store().set("variables", json.dumps({name: os.environ[name] for name in _SHARED}))
            except (RuntimeError, ValueError) as error:
                job.store().set("variables", json.dumps(str(error)))
    if isinstance(variables := json.loads(job.store().get("variables")), str):
        raise InputError(
            f"TorchTPU cannot start this job on this host ({variables}). Set TPU_DETECTION_PROCESSES, or torchrun's "
            "--nproc-per-node, to 1 or to the number of chips. "
            f"It is {local}, and the host has {counted(private.count_chips(), 'chip')}."
        )
    os.environ.update(variables)


def _require_all_hosts(started: int) -> None:
    """Raise an error if the job has started on one host of a slice that has several."""
    if started == 1 and (hosts := len(os.environ.get("TPU_WORKER_HOSTNAMES", "").strip(",").split(","))) > 1:
        raise InputError(
            f"This slice has {hosts} hosts, and TorchTPU needs all of them. Start the command on each with torchrun, "
            "as docs/slices.md shows."
        )
