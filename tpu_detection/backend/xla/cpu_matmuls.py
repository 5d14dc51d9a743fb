"""Keep XLA's CPU backend from multiplying by an earlier step's weights.

It hands large float32 matmuls to XNNPACK, which packs an operand that is an argument of the program, and packs it again
only when its address changes. New weights often get the address of old ones. A TPU has no such path.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend.xla import private

FLAG = "--xla_cpu_use_xnnpack=false"
"""This flag avoids the bug, but XLA reads it only as it starts."""
flag_is_set = False
"""True if this package started XLA, and so set that flag."""


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `F.linear` safely without the flag. Doubling is exact, and the doubled weight is not a program argument."""

    is_float32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("xla")
    if flag_is_set or not is_float32 or not private.runtime_devices()[0].startswith("CPU"):
        return F.linear(input, weight, bias)
    return F.linear(input * 0.5, weight * 2, bias)
