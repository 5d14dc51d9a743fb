"""Mark each row's largest values. For a TPU the least of them is found by bisection, with no sort."""

import torch
from torch import Tensor

from tpu_detection.backend import front_end_of, is_static
from tpu_detection.backend.kernels import selection
from tpu_detection.ops.select import positions


@torch.library.custom_op("tpu_detection::top_mask", mutates_args=())
def top_mask(values: Tensor, counts: Tensor) -> Tensor:
    """Mark the `counts` [B] (int32, 0 to N) largest of float32 values [B, N]. Ties go to the lower index."""
    if is_static(values.device):
        return front_end_of(values.device).run(selection.top_mask, values, counts)
    order = values.argsort(dim=1, descending=True, stable=True)
    chosen = positions(values.shape[1], values) < counts[:, None]
    return torch.zeros_like(chosen).scatter(1, order, chosen)


@top_mask.register_fake
def _(values: Tensor, counts: Tensor) -> Tensor:
    return torch.empty_like(values, dtype=torch.bool)
