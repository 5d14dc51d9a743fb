"""Boxes as offsets from reference boxes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tpu_detection.ops.division import divide


@dataclass
class BoxCoder:
    """torchvision's encoding, for tensors [..., 4] that broadcast, always in float32."""

    weights: tuple[float, float, float, float]
    bbox_xform_clip: float = math.log(1000 / 16)

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        centre, size = _centre_and_size(boxes)
        reference_centre, reference_size = _centre_and_size(references)
        deltas = torch.cat([(centre - reference_centre) / reference_size, (size / reference_size).log()], -1)
        return deltas * deltas.new_tensor(self.weights)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        reference_centre, reference_size = _centre_and_size(references)
        shift, growth = divide(deltas.float(), references.new_tensor(self.weights)).split(2, dim=-1)
        centre = shift * reference_size + reference_centre
        half = growth.clamp(max=self.bbox_xform_clip).exp() * reference_size * 0.5
        return torch.cat([centre - half, centre + half], -1)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = boxes.split(2, dim=-1)
    size = high - low
    return low + 0.5 * size, size
