"""Draw a balanced random sample of positive and negative boxes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.ops.random import uniform
from tpu_detection.ops.select import take
from tpu_detection.ops.top_k import top_k


class Samples(NamedTuple):
    """The sampled boxes, [B, R] in each field. Positives come first, then negatives, then padding."""

    index: Tensor  # type: ignore[assignment]
    positive: Tensor
    valid: Tensor


@dataclass
class Sampler:
    batch_size_per_image: int
    positive_fraction: float

    @property
    def most_positives(self) -> int:
        return int(self.batch_size_per_image * self.positive_fraction)

    def draw_keys(self, like: Tensor) -> Tensor:
        """Return a key in [0, 1) for each box. The largest are sampled. Replace this method to pin the sample."""
        return uniform(like.shape[0], like.shape[1], like.device)

    def __call__(self, positive: Tensor, negative: Tensor) -> Samples:
        """Sample from the boxes that are flagged in `positive` and `negative`, both [B, N] bool."""
        keys = self.draw_keys(positive)
        # Positive keys move to [2, 3], so that one more sort puts the chosen positives before the negatives.
        positive_keys, positives = top_k(torch.where(positive, keys + 2, -1.0), self.most_positives)
        negative_keys, negatives = top_k(torch.where(negative, keys, -1.0), self.batch_size_per_image)
        slots = min(self.batch_size_per_image, keys.shape[1])
        keys, order = top_k(torch.cat([positive_keys, negative_keys], 1), slots)
        index = take(torch.cat([positives, negatives], 1), order)
        return Samples(index, positive=keys >= constant(2, keys), valid=keys >= constant(0, keys))
