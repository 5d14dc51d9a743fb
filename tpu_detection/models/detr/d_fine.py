"""D-FINE: RT-DETR with a distribution over bins for each side of a box, which the last layer teaches the others."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.d_fine.modeling_d_fine import weighting_function

from tpu_detection.backend.host_tables import made_on_host
from tpu_detection.backend.peers import batch_sum
from tpu_detection.config.families.detr import Resize
from tpu_detection.core.specs import InputSpec
from tpu_detection.models.detr.layers import DeformableAttention, keep_float32
from tpu_detection.models.detr.rt_detr import RtDetr
from tpu_detection.models.detr.sets import Objects, Predictions, corners, overlaps, total

_TEMPERATURE = 5


class _Expectation(nn.Module):
    """Computes each side's mean offset. transformers uses a matmul, which a TPU would round."""

    def forward(self, logits: Tensor, offsets: Tensor) -> Tensor:
        return (logits.unflatten(2, (4, -1)).softmax(3) * offsets).sum(3)


class DFine(RtDetr):
    def __init__(self, stock: Any, inputs: InputSpec, resize: Resize) -> None:
        super().__init__(stock, inputs, resize)
        self.decoder.integral = _Expectation()
        keep_float32(self.decoder.pre_bbox_head)

    def _attention(self, stock: Any) -> DeformableAttention:
        return DeformableAttention(stock, stock.num_points_list, stock.offset_scale)

    def _bounded(self, found: Predictions) -> Predictions:
        return found._replace(boxes=found.boxes.clamp(0, 1))

    def _side_losses(
        self, decoded: Any, queries: slice, layers: int, matched: Objects, used: Tensor, count: Tensor
    ) -> dict[str, Tensor]:
        """Return D-FINE's localisation and distillation losses.

        The decoder lists a first guess before its layers' boxes, and none before their distributions. As in
        transformers, a layer's distribution therefore goes with the boxes and matches of the layer before it.
        """
        bins = decoded.intermediate_predicted_corners[:, :, queries].unflatten(3, (4, -1))
        students, teacher = bins[:, :layers], bins[:, -1:].detach()
        matched, used = Objects(*(each[:, :layers] for each in matched)), used[:, :layers]
        boxes = decoded.intermediate_reference_points[:, :layers, queries].detach().clamp(0, 1)
        iou = overlaps(boxes, matched.boxes)[0]

        wanted = self._two_hot(decoded.initial_reference_points[:, :layers, queries], matched.boxes)
        localisation = total(-iou * (wanted * students.log_softmax(4)).sum((3, 4)), matched.valid) / count

        taught, learnt = ((each / _TEMPERATURE).log_softmax(4) for each in (teacher, students))
        confidence = decoded.intermediate_logits[:, -1:, queries].detach().float().amax(3).sigmoid()
        divergence = torch.where(matched.valid, iou, confidence) * (taught.exp() * (taught - learnt)).sum(4).mean(3)
        distillation = _TEMPERATURE**2 * _balanced_mean(divergence, matched.valid, used & ~matched.valid).sum()
        config = self.config
        return {"loss_fgl": config.weight_loss_fgl * localisation, "loss_ddf": config.weight_loss_ddf * distillation}

    def _two_hot(self, references: Tensor, boxes: Tensor) -> Tensor:
        """Return the weights [..., 4, bins] of the two bins whose mean moves each side of a reference onto its box."""
        scale = abs(self.config.reg_scale)
        x, y, width, height = references.unbind(-1)
        x1, y1, x2, y2 = corners(boxes)
        units = torch.stack([width, height, width, height], -1) / scale + 1e-16
        offsets = torch.stack([x - x1, y - y1, x2 - x, y2 - y], -1) / units - scale / 2

        bins = made_on_host(boxes.device, _bins, self.config.max_num_bins, self.config.up, scale)
        passed = ((offsets[..., None] - bins[:-1]) / (bins[1:] - bins[:-1])).clamp(0, 1)
        edge = torch.ones_like(passed[..., :1])
        return torch.cat([edge, passed], -1) - torch.cat([passed, 0 * edge], -1)


def _bins(count: int, up: float, scale: float) -> Tensor:
    span: Any = torch.tensor([[up], [scale]])
    return weighting_function(count, *span)


def _balanced_mean(values: Tensor, matched: Tensor, others: Tensor) -> Tensor:
    """Average each layer's matched and other queries, weighting the two means by the roots of their counts."""
    roots = [batch_sum(each.float().sum((0, 2))).sqrt() for each in (matched, others)]
    first, second = (
        batch_sum(total(values, each, (0, 2))) / root.clamp(min=1)
        for each, root in zip((matched, others), roots, strict=True)
    )
    return (first + second) / (roots[0] + roots[1]).clamp(min=1)
