"""RT-DETRv2: the encoder proposes the queries, and each decoder layer refines their boxes."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.backend.peers import batch_count
from tpu_detection.config.families.detr import Resize
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch
from tpu_detection.models.detr import sets
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.models.detr.denoising import DRAWS, Denoising, denoising_queries, slot_count
from tpu_detection.models.detr.layers import DeformableAttention, HostPositions, keep_float32, replace_layers
from tpu_detection.models.detr.proposals import cell_boxes
from tpu_detection.models.detr.sets import Objects, Predictions
from tpu_detection.ops.hungarian import Matches
from tpu_detection.ops.random import uniform
from tpu_detection.ops.select import take


class RtDetr(SetDetector):
    class_layers: ClassVar = {r"enc_score_head|denoising_class_embed|decoder\.class_embed\.\d+": 1}
    encoder_input_proj: Any
    encoder: Any
    decoder_input_proj: Any
    denoising_class_embed: Any
    enc_output: Any
    enc_score_head: Any
    enc_bbox_head: Any

    def __init__(self, stock: Any, inputs: InputSpec, resize: Resize) -> None:
        super().__init__(stock, inputs, resize)
        strides = list(self.config.feat_strides)
        self.require_cells(strides + [2 * strides[-1]] * (len(self.decoder_input_proj) - len(strides)))
        self.draw_noise = uniform
        replace_layers(self, "SinePositionEmbedding", HostPositions)
        replace_layers(self, "MultiscaleDeformableAttention", self._attention)
        keep_float32(self.enc_bbox_head, *self.decoder.bbox_embed)

    def predict(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        decoded = self._decode(images, None, self.config.num_queries)[0]
        return decoded.intermediate_logits[:, -1], decoded.intermediate_reference_points[:, -1]

    def set_losses(self, images: ImageBatch, objects: Objects) -> dict[str, Tensor]:
        config, noised, slots = self.config, None, 0
        few = self.training_queries or 0
        queries = min(few, config.num_queries) if objects.valid.shape[1] <= few else config.num_queries
        if config.num_denoising > 0:
            with step_part("denoising"):
                slots = slot_count(config, objects)
                draws = self.draw_noise(len(objects.valid), slots * DRAWS, objects.valid.device)
                noise = draws.unflatten(1, (-1, DRAWS))
                noised = denoising_queries(config, self.denoising_class_embed, objects, noise, queries)
        decoded, proposals = self._decode(images, noised, queries)
        parts = self._loss_parts(decoded, proposals, objects, noised, slots)
        with step_part("losses"):
            names = dict.fromkeys(name for part in parts for name in part)
            return {name: torch.stack([part[name] for part in parts if name in part]).sum() for name in names}

    def _loss_parts(
        self, decoded: Any, proposals: Predictions, objects: Objects, noised: Denoising | None, slots: int
    ) -> list[dict[str, Tensor]]:
        """Return the losses of the model's own queries, and those of the denoising queries in the first `slots`."""
        logits, boxes = decoded.intermediate_logits, decoded.intermediate_reference_points
        if self.config.auxiliary_loss:
            found = sets.joined([Predictions(logits[:, :, slots:], boxes[:, :, slots:]), proposals])
        else:
            found = sets.joined([Predictions(logits[:, -1:, slots:], boxes[:, -1:, slots:])])
        matches = self._match(found, objects)
        with step_part("losses"):
            matched = objects.at(*matches)
            parts = [self._losses(found, matched, torch.ones_like(matched.valid), batch_count(objects.valid))]
            if self.config.auxiliary_loss and noised:
                restored = Predictions(logits[:, :, :slots].float(), boxes[:, :, :slots])
                parts.append(self._denoising_losses(restored, noised))
            return parts

    def _attention(self, stock: Any) -> DeformableAttention:
        return DeformableAttention(stock, stock.n_points_list, stock.offset_scale)

    def _match(self, found: Predictions, objects: Objects) -> Matches:
        config = self.config

        def class_cost(scores: Tensor) -> Tensor:
            return sets.focal_cost(scores, config.matcher_alpha, config.matcher_gamma)

        weights = config.matcher_class_cost, config.matcher_bbox_cost, config.matcher_giou_cost
        with step_part("matching"):
            costs = sets.pair_costs(found.logits.sigmoid(), found.boxes, objects, class_cost, weights)
            return sets.assign(costs, objects)

    def _denoising_losses(self, restored: Predictions, noised: Denoising) -> dict[str, Tensor]:
        sources = for_each_set(noised.objects, restored.boxes.shape[1])
        return self._losses(restored, sources, noised.used.expand_as(sources.valid), batch_count(noised.objects.valid))

    def _losses(self, found: Predictions, matched: Objects, used: Tensor, count: Tensor) -> dict[str, Tensor]:
        return self._class_loss(found, matched, used, count) | self._box_losses(found.boxes, matched, count)

    def _class_loss(self, found: Predictions, matched: Objects, used: Tensor, count: Tensor) -> dict[str, Tensor]:
        """Return the varifocal loss, whose target for a matched query is its box's IoU."""
        config, (logits, boxes) = self.config, found
        is_own, zero = matched.one_hot(logits.shape[3]), constant(0, logits)
        target = torch.where(is_own, sets.overlaps(boxes.detach(), matched.boxes)[0][..., None], zero)
        weight = torch.where(
            is_own, target, config.focal_loss_alpha * logits.detach().sigmoid() ** config.focal_loss_gamma
        )
        varifocal = sets.total(sets.cross_entropy(logits, weight * target, weight * (1 - target)).sum(3), used)
        return {"loss_vfl": config.weight_loss_vfl / count * varifocal}

    def _box_losses(self, boxes: Tensor, matched: Objects, count: Tensor) -> dict[str, Tensor]:
        config = self.config
        return sets.box_losses(boxes, matched, config.weight_loss_bbox / count, config.weight_loss_giou / count)

    def _decode(self, images: ImageBatch, noised: Denoising | None, count: int) -> tuple[Any, Predictions]:
        """Return the output of transformers' decoder, and the encoder's proposals."""
        with step_part("backbone"):
            maps = self.backbone.model(self.normalize(images)).feature_maps
        with step_part("encoder"):
            maps = [layer(each) for layer, each in zip(self.encoder_input_proj, maps, strict=True)]
            maps = self.encoder(maps).last_hidden_state
            # A level beyond the encoder's is made from its last.
            maps = [layer(maps[min(level, len(maps) - 1)]) for level, layer in enumerate(self.decoder_input_proj)]
            sizes = [(each.shape[2], each.shape[3]) for each in maps]
            memory = torch.cat([each.flatten(2).transpose(1, 2) for each in maps], 1)
        with step_part("proposals"):
            features, logits, box_logits = self._propose(memory, sizes, count)
            queries = [features.detach().float(), box_logits.detach()]
            if noised:
                queries = [torch.cat(pair, 1) for pair in zip(noised[:2], queries, strict=True)]
        with step_part("decoder"):
            decoded = self.decoder(
                inputs_embeds=queries[0],
                reference_points=queries[1],
                encoder_hidden_states=memory,
                encoder_attention_mask=noised and noised.attention_mask,
                spatial_shapes=None,
                spatial_shapes_list=sizes,
            )
        return decoded, Predictions(logits[:, None], box_logits.sigmoid()[:, None])

    def _propose(self, memory: Tensor, sizes: list[tuple[int, int]], count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the best cells' proposals. The heads rerun on those cells, so the backward pass skips the rest."""
        anchors, is_clear = cell_boxes(sizes, memory.device, as_logits=True)
        memory = torch.where(is_clear, memory, constant(0, memory))
        cells = self.best_cells(self.enc_score_head(self.enc_output(memory.detach())).amax(2))[:, :count]
        features = self.enc_output(take(memory, cells))
        box_logits = self.enc_bbox_head(features) + take(anchors.expand(len(memory), -1, -1), cells)
        return features, self.enc_score_head(features), box_logits


def for_each_set(objects: Objects, count: int) -> Objects:
    """Repeat each query's object, [B, Q], for that many sets."""
    return Objects(*(each[:, None].expand(-1, count, *each.shape[1:]) for each in objects))
