"""Let a backward pass run on XLA in a process whose first one ran on the CPU.

Autograd makes a thread for each device at the process's first backward pass, and fails an internal assertion on a
device that starts later.
"""

import threading

import torch

_checked = threading.local()


def allow_backward(device: torch.device) -> None:
    """Run backward passes on the calling thread if XLA has no autograd thread. No other device has one then."""
    if getattr(_checked, "done", False) or not torch.autograd.is_multithreading_enabled():
        return
    try:
        with torch.inference_mode(False), torch.enable_grad():
            probe = torch.zeros(1).to(device).requires_grad_()
            torch.autograd.grad(probe.sum(), probe)
        _checked.done = True
    except RuntimeError as error:
        if "device_ready_queues_" not in str(error):
            raise
        torch.autograd.set_multithreading_enabled(False)
