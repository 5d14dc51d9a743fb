"""D-FINE: RT-DETR with a distribution over bins for each side of a box, which the last layer teaches the others."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.d_fine.modeling_d_fine import weighting_function

from tpu_detection.backend import constant
from tpu_detection.backend.peers import batch_count, batch_sum
from tpu_detection.config.families.detr import Resize
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.step_parts import step_part
from tpu_detection.models.detr.denoising import Denoising
from tpu_detection.models.detr.layers import DeformableAttention, keep_float32
from tpu_detection.models.detr.rt_detr import RtDetr, for_each_set
from tpu_detection.models.detr.sets import Objects, Predictions, corners, joined, overlaps, total
from tpu_detection.ops.hungarian import Matches
from tpu_detection.ops.select import positions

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

    def _loss_parts(
        self, decoded: Any, proposals: Predictions, objects: Objects, noised: Denoising | None, slots: int
    ) -> list[dict[str, Tensor]]:
        """Return the losses as D-FINE's authors have them, where transformers leaves out a layer.

        The sets are the decoder's first guess, each of its layers, and the proposals. Each set learns its classes from
        its own matches, and its boxes and bins from the union of all sets' matches.
        """
        if not self.config.auxiliary_loss:
            return super()._loss_parts(decoded, proposals, objects, noised, slots)
        logits, boxes = decoded.intermediate_logits.float(), decoded.intermediate_reference_points
        boxes = torch.cat([boxes[..., :2], boxes[..., 2:].clamp(min=0)], 3)  # The bins can turn a box inside out.
        own, copies = slice(slots, None), slice(slots)
        found = joined([Predictions(logits[:, :, own], boxes[:, :, own]), proposals])
        matches = self._match(found, objects)
        with step_part("losses"):
            matched, union = objects.at(*matches), _union(matches, objects)
            everywhere, count = torch.ones_like(union.valid), batch_count(union.valid)
            # The distillation weights the means of the matched and the other queries by the roots of their counts.
            roots = torch.stack([batch_sum(each.float().sum()) for each in (union.valid, ~union.valid)]).sqrt()
            shares = roots / roots.sum()
            parts = [
                self._class_loss(found, matched, everywhere[:, None], batch_count(objects.valid)),
                self._box_losses(found.boxes, for_each_set(union, found.boxes.shape[1]), count),
                self._bin_losses(decoded, own, boxes[:, 1:, own], union, everywhere, shares),
            ]
            if noised:
                parts += [
                    self._denoising_losses(Predictions(logits[:, :, copies], boxes[:, :, copies]), noised),
                    self._bin_losses(decoded, copies, boxes[:, 1:, copies], noised.objects, noised.used, shares),
                ]
            return parts

    def _bin_losses(
        self, decoded: Any, queries: slice, boxes: Tensor, matched: Objects, used: Tensor, shares: Tensor
    ) -> dict[str, Tensor]:
        """Return the localisation and distillation losses of those queries. boxes: each layer's. matched: [B, Q]."""
        config, valid, others = self.config, matched.valid[:, None], (used & ~matched.valid)[:, None]
        bins, count = decoded.intermediate_predicted_corners[:, :, queries].unflatten(3, (4, -1)), batch_count(valid)
        iou = overlaps(boxes.detach(), matched.boxes[:, None])[0]

        # Every layer moves the sides of the first guess.
        wanted = self._two_hot(decoded.initial_reference_points[:, :1, queries], matched.boxes[:, None])
        localisation = total(-iou * (wanted * bins.log_softmax(4)).sum((3, 4)), valid) / count

        softened = (bins / _TEMPERATURE).log_softmax(4)
        taught = softened[:, -1:].detach()
        confidence = decoded.intermediate_logits[:, -1:, queries].detach().float().amax(3).sigmoid()
        divergence = torch.where(valid, iou, confidence) * (taught.exp() * (taught - softened)).sum(4).mean(3)
        is_student = positions(bins.shape[1], bins)[:, None] < constant(bins.shape[1] - 1, matched.classes)
        means = [total(divergence, each & is_student) / batch_count(each) for each in (valid, others)]
        distillation = _TEMPERATURE**2 * (shares * torch.stack(means)).sum()
        return {"loss_fgl": config.weight_loss_fgl * localisation, "loss_ddf": config.weight_loss_ddf * distillation}

    def _two_hot(self, references: Tensor, boxes: Tensor) -> Tensor:
        """Return the weights [..., 4, bins] of the two bins whose mean moves each side of a reference onto its box.

        The bins come from the weights that decode the boxes. D-FINE-X's config states another scale than those.
        """
        up, scale = self.decoder.up.detach(), self.decoder.reg_scale.detach().abs()
        x, y, width, height = references.unbind(-1)
        x1, y1, x2, y2 = corners(boxes)
        units = torch.stack([width, height, width, height], -1) / scale + 1e-16
        offsets = torch.stack([x - x1, y - y1, x2 - x, y2 - y], -1) / units - scale / 2

        bins = weighting_function(self.config.max_num_bins, up, scale)
        passed = ((offsets[..., None] - bins[:-1]) / (bins[1:] - bins[:-1])).clamp(0, 1)
        edge = torch.ones_like(passed[..., :1])
        return torch.cat([edge, passed], -1) - torch.cat([passed, 0 * edge], -1)


def _union(matches: Matches, objects: Objects) -> Objects:
    """Return, as [B, Q], the object that most sets matched to each query. The first of the objects wins a tie."""
    slots = positions(objects.valid.shape[1], matches.objects)
    votes = ((matches.objects[..., None] == slots) & matches.matched[..., None]).sum(1, dtype=torch.int32)
    most = votes.amax(2)
    first = torch.where(votes == most[..., None], slots, constant(len(slots) - 1, slots)).amin(2)
    return objects.at(first, most > constant(0, most))
