"""Keep XLA's CPU backend from multiplying by an earlier step's weights.

It hands large float32 products to XNNPACK, which packs an operand that is an argument of the program, and packs it
again only when its address changes. New weights often get the address of old ones. A TPU has no such path.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend.xla import private

FLAG = "--xla_cpu_use_xnnpack=false"
"""The cure, which XLA reads only as it starts."""
is_cured = False
"""Whether this package started XLA, with that flag."""


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a runtime that someone else started. Doubled, the weight is no argument, and nothing rounds."""

    is_float32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("xla")
    if is_cured or not is_float32 or not private.runtime_devices()[0].startswith("CPU"):
        return F.linear(input, weight, bias)
    return F.linear(input * 0.5, weight * 2, bias)
