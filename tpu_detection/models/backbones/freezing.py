"""Freeze the early stages of a backbone, whichever library it comes from."""

import re
from collections.abc import Iterable, Sequence

from torch import Tensor


def freeze_stages(weights: Iterable[tuple[str, Tensor]], stages: Sequence[str], trainable: int) -> None:
    """Freeze every weight that comes before the last `trainable` stages.

    weights: names and tensors, in the order of the layers.
    stages: for each stage, a regular expression that is first found in the name of that stage's first weight.
    """
    patterns = stages[max(len(stages) - trainable, 0) :]
    for name, weight in weights:
        if any(re.search(pattern, name) for pattern in patterns):
            return
        weight.requires_grad_(False)
