"""RF-DETR: a DINOv2 that attends within windows, and a decoder that trains on several groups of queries at once."""

import copy
import math
import re
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.rf_detr.modeling_rf_detr import RfDetrAttention, refine_bboxes

from tpu_detection.backend import constant
from tpu_detection.backend.peers import batch_count
from tpu_detection.config.families.detr import Resize
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch
from tpu_detection.models.detr import sets
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.models.detr.layers import DeformableAttention, keep_float32, replace_layers
from tpu_detection.models.detr.proposals import cell_boxes
from tpu_detection.models.detr.sets import Objects, Predictions
from tpu_detection.ops.hungarian import Matches
from tpu_detection.ops.replacing import Replacing
from tpu_detection.ops.select import take

# RF-DETR's recipe scales the learning rate by these, for each ViT layer and each part further from the heads.
_LAYER_DECAY, _PART_DECAY = 0.8, 0.7


class _WithinGroups(RfDetrAttention):
    """Attends within each group. transformers stacks groups before images, which would move data between chips."""

    def __init__(self, stock: Any) -> None:
        config: Any = copy.copy(stock.config)
        config.group_detr = 1
        super().__init__(config, stock.layer_idx)
        for name, layer in stock.named_children():
            self.add_module(name, layer)

    def forward(self, hidden_states: Tensor, position_embeddings: Any = None, **_: Any) -> Any:
        apart = (
            each.reshape(-1, self.config.num_queries, each.shape[2]) for each in (hidden_states, position_embeddings)
        )
        return super().forward(*apart)[0].reshape(hidden_states.shape), None


def _for_each_window(class_tokens: Tensor, windows: int, *_: int) -> Tensor:
    """Repeat the class token for each window. transformers tiles the batch, which would move it between chips."""
    return class_tokens.expand(-1, windows, -1).flatten(0, 1)[:, None]


class Stage(NamedTuple):
    """The predictions of the decoder's layers or of the encoder, with the groups' queries one after another."""

    found: Predictions
    states: Tensor
    """[B, layers, groups x Q, C]: what the heads read."""


class RfDetr(SetDetector):
    stock_heads = ("class_embed", "bbox_embed")
    class_layers: ClassVar = {r"class_embed|enc_out_class_embed\.\d+": 1}
    reference_point_embed: Any
    query_feat: Any
    enc_output: Any
    enc_output_norm: Any
    enc_out_class_embed: Any
    enc_out_bbox_embed: Any
    class_embed: Any
    bbox_embed: Any

    def __init__(self, stock: Any, inputs: InputSpec, resize: Resize) -> None:
        super().__init__(stock, inputs, resize)
        self.require_cells([self.config.backbone_config.patch_size])
        replace_layers(self, "RfDetrAttention", _WithinGroups)
        replace_layers(
            self, "MultiscaleDeformableAttention", lambda each: DeformableAttention(each, [each.n_points], 0.5)
        )
        keep_float32(self.bbox_embed, *self.enc_out_bbox_embed)
        for layer in self.backbone.modules():
            layer._forward_hooks.clear()  # transformers collects the ViT's maps with hooks that cannot be pickled.

    def backbone_parameters(self) -> Iterable[nn.Parameter]:
        return self.backbone.backbone.parameters()

    def rate_scale(self, name: str) -> float:
        if not name.startswith("backbone.backbone."):
            return _PART_DECAY if name.startswith("decoder.") else 1
        top = self.config.backbone_config.out_indices[-1] + 2
        layer = re.search(r"\.layer\.(\d+)\.", name)
        depth = int(layer[1]) + 1 if layer else 0 if ".embeddings." in name else top
        return _PART_DECAY**2 * _LAYER_DECAY ** (top - depth)

    def predict(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        logits, boxes = self._layers(images, groups=1, every_layer=False)[0].found
        return logits[:, 0], boxes[:, 0]

    def set_losses(self, images: ImageBatch, objects: Objects) -> dict[str, Tensor]:
        decoded, proposed, _ = self._layers(images, self.config.group_detr, self.config.auxiliary_loss)
        return self._box_losses(sets.joined([decoded.found, proposed.found]), objects)[0]

    def _box_losses(
        self, found: Predictions, objects: Objects, other_costs: Tensor | None = None
    ) -> tuple[dict[str, Tensor], Matches]:
        """Match each group of each layer, and return the class and box losses and the matches."""
        config = self.config
        logits, boxes = (each.reshape(len(each), -1, config.num_queries, each.shape[3]) for each in found)
        scores, factors = logits.sigmoid(), (config.class_cost, config.bbox_cost, config.giou_cost)
        with step_part("matching"):
            costs = sets.pair_costs(scores, boxes, objects, sets.focal_cost, factors)
            matches = sets.assign(costs if other_costs is None else costs + other_costs, objects)
            matched = objects.at(*matches)
        with step_part("losses"):
            # A matched query's target for its class lies between its own score and its box's IoU.
            iou = sets.overlaps(boxes.detach(), matched.boxes)[0][..., None]
            target = (scores.detach() ** config.focal_alpha * iou ** (1 - config.focal_alpha)).clamp(min=0.01)
            is_own = matched.one_hot(logits.shape[3])
            weights = torch.where(is_own, target, constant(0, target)), torch.where(is_own, 1 - target, scores * scores)
            count = batch_count(objects.valid.float() * config.group_detr)
            classes = config.class_loss_coefficient / count * sets.cross_entropy(logits, *weights).sum()
            l1, giou = config.bbox_loss_coefficient / count, config.giou_loss_coefficient / count
            return {"loss_ce": classes} | sets.box_losses(boxes, matched, l1, giou), matches

    def _layers(self, images: ImageBatch, groups: int, every_layer: bool) -> tuple[Stage, Stage, Tensor]:
        """Return the decoder's and the encoder's predictions, and the feature map that both read."""
        with step_part("backbone"):
            maps = self._vit_maps(self.normalize(images))
        with step_part("encoder"):
            features = self.backbone.projector(maps)
            sizes, memory = [(features.shape[2], features.shape[3])], features.flatten(2).transpose(1, 2)
        with step_part("proposals"):
            proposals = self._propose(memory, sizes, groups)
        with step_part("decoder"):
            count = groups * self.config.num_queries
            references = refine_bboxes(proposals.found.boxes[:, 0].detach(), self.reference_point_embed.weight[:count])
            decoded = self.decoder(
                inputs_embeds=self.query_feat.weight[:count].expand(len(memory), -1, -1),
                reference_points=references,
                valid_ratios=references.new_ones(1, 1, 2),
                encoder_hidden_states=memory,
                spatial_shapes_list=sizes,
            )
            states = decoded.intermediate_hidden_states[0 if every_layer else -1 :].transpose(0, 1)
        with step_part("heads"):
            boxes = refine_bboxes(references[:, None], self.bbox_embed(states))
            return Stage(Predictions(self.class_embed(states), boxes), states), proposals, features

    def _vit_maps(self, pixels: Tensor) -> list[Tensor]:
        vit = self.backbone.backbone
        with Replacing({Tensor.repeat: _for_each_window}):
            states = [vit.embeddings(pixels)]
        for layer in vit.encoder.layer[: max(vit.out_indices)]:
            states.append(layer(states[-1]))
        norm = vit.layernorm if vit.config.apply_layernorm else nn.Identity()
        grid = [side // vit.config.patch_size for side in pixels.shape[2:]]
        patches = (vit.window_unpartition(norm(states[at])[:, 1:], *pixels.shape[2:]) for at in vit.out_indices)
        return [each.reshape(len(pixels), *grid, -1).permute(0, 3, 1, 2) for each in patches]

    def _propose(self, memory: Tensor, sizes: list[tuple[int, int]], groups: int) -> Stage:
        """Return each group's proposals. The heads rerun on the chosen cells, so the backward pass skips the rest."""
        anchors, is_clear = cell_boxes(sizes, memory.device)
        memory = torch.where(is_clear, memory, constant(0, memory))

        def encoded(group: int, features: Tensor) -> Tensor:
            return self.enc_output_norm[group](self.enc_output[group](features))

        by_group = [self.enc_out_class_embed[group](encoded(group, memory.detach())).amax(2) for group in range(groups)]
        scores = torch.stack(by_group, 1)
        scores = torch.where(is_clear[:, 0], scores, constant(-math.inf, scores))
        cells = self.best_cells(scores.flatten(0, 1)).reshape(len(memory), -1)
        chosen = [encoded(group, each) for group, each in enumerate(take(memory, cells).chunk(groups, 1))]
        logits, deltas = (
            torch.cat([head(each) for head, each in zip(heads, chosen, strict=False)], 1)
            for heads in (self.enc_out_class_embed, self.enc_out_bbox_embed)
        )
        boxes = refine_bboxes(take(anchors.expand(len(memory), -1, -1), cells), deltas)
        return Stage(Predictions(logits[:, None], boxes[:, None]), torch.cat(chosen, 1)[:, None])
