"""Mark each row's largest values. For a TPU the least of them is found by bisection, with no sort."""

import torch
from torch import Tensor

from tpu_detection.backend import is_static
from tpu_detection.ops.select import positions


@torch.library.custom_op("tpu_detection::top_mask", mutates_args=())
def top_mask(values: Tensor, counts: Tensor) -> Tensor:
    """values: [B, N] float32. counts: [B] int32, from 0 to N. Returns [B, N] bool. Ties go to the lower index."""
    if is_static(values.device):
        return _by_bisection(values, counts)
    order = values.argsort(dim=1, descending=True, stable=True)
    chosen = positions(values.shape[1], values) < counts[:, None]
    return torch.zeros_like(chosen).scatter(1, order, chosen)


def _by_bisection(values: Tensor, counts: Tensor) -> Tensor:
    bits = values.view(torch.int32)
    # With a negative number's other bits flipped, the integers are ordered as the floats are.
    keys = torch.where(bits < 0, bits ^ (2**31 - 1), bits)
    least = torch.full_like(counts, -(2**31))
    for bit in range(31, -1, -1):
        bound = torch.zeros_like(least) if bit == 31 else least + 2**bit
        least = torch.where((keys >= bound[:, None]).sum(1) >= counts, bound, least)
    above, tied = keys > least[:, None], keys == least[:, None]
    return above | (tied & (tied.cumsum(1) <= (counts - above.sum(1))[:, None]))


@top_mask.register_fake
def _(values: Tensor, counts: Tensor) -> Tensor:
    return torch.empty_like(values, dtype=torch.bool)


@top_mask.register_kernel("xla")
def _(values: Tensor, counts: Tensor) -> Tensor:
    from tpu_detection.backend.xla import selection_loops

    return selection_loops.top_mask(values, counts)
