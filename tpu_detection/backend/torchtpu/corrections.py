"""Layers that behave on TorchTPU as they do on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend.batch_norm import batch_norm


def _in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def widened(input: Tensor, *arguments: Any, **options: Any) -> Tensor:
        widens = input.dtype == torch.bfloat16 and torch.is_autocast_enabled(input.device.type)
        return function(input.float() if widens else input, *arguments, **options)

    return widened


def _argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Compute argmax in int32. TorchTPU's version carries a 64-bit index for every element, which a TPU emulates."""
    from tpu_detection.backend.torchtpu import graph

    if dim is None or input.device.type != "tpu" or input.dim() == 0 or input.numel() == 0:
        return input.argmax(dim, keepdim)
    index = graph.run_kernel(graph.argmax, input, axis=dim % input.dim()).long()
    return index.unsqueeze(dim) if keepdim else index


# Its autocast leaves these in bf16. A layer norm then does not compile, and a softmax sums in bf16.
_WIDENED = (F.layer_norm, F.softmax, F.log_softmax, Tensor.softmax, Tensor.log_softmax)
CORRECTIONS: dict[Any, Callable[..., Tensor]] = {each: _in_float32(each) for each in _WIDENED}
CORRECTIONS[Tensor.argmax] = _argmax
CORRECTIONS[F.batch_norm] = batch_norm  # Its own never updates the running statistics.
