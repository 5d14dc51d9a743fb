"""DETR: learned queries attend to the backbone's last feature map."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.backend.peers import batch_count, batch_sum
from tpu_detection.config.families.detr import Resize
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch
from tpu_detection.models.detr.base import SetDetector
from tpu_detection.models.detr.layers import keep_float32
from tpu_detection.models.detr.sets import Objects, Predictions, box_losses, match
from tpu_detection.ops.select import pick, positions, take
from tpu_detection.ops.top_k import top_k

_TEMPERATURE = 10_000


class Detr(SetDetector):
    """DETR, with padding masked out of attention. The last class output means "no object"."""

    stock_heads = ("class_labels_classifier", "bbox_predictor")
    class_layers: ClassVar = {"class_labels_classifier": 1}
    input_projection: Any
    query_position_embeddings: Any
    encoder: Any
    class_labels_classifier: Any
    bbox_predictor: Any

    def __init__(self, stock: Any, inputs: InputSpec, resize: Resize) -> None:
        super().__init__(stock, inputs, resize)
        keep_float32(self.bbox_predictor)

    def predict(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        logits, boxes = self._layers(images, every_layer=False)
        return logits[:, 0], boxes[:, 0]

    def set_losses(self, images: ImageBatch, objects: Objects) -> dict[str, Tensor]:
        config = self.config
        logits, boxes = self._layers(images, config.auxiliary_loss)
        costs = config.class_cost, config.bbox_cost, config.giou_cost
        matched = match(logits.softmax(3), boxes, objects, torch.neg, costs)
        with step_part("losses"):
            classes = torch.where(matched.valid, matched.classes, constant(config.num_labels, matched.classes))
            weights = torch.where(matched.valid, constant(1, logits), constant(config.eos_coefficient, logits))
            sums = (weights * -pick(logits.log_softmax(3), classes)).sum((0, 2))
            by_layer, count = batch_sum(sums) / batch_sum(weights.sum((0, 2))), batch_count(objects.valid)
            l1, giou = config.bbox_loss_coefficient / count, config.giou_loss_coefficient / count
            return {"loss_ce": by_layer.sum()} | box_losses(boxes, matched, l1, giou)

    def best(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the best queries, each with its best class only."""
        of_objects = logits[:, :, :-1]
        top, classes = of_objects.amax(2), positions(of_objects.shape[2], logits)
        first = torch.where(of_objects == top[:, :, None], classes, constant(len(classes) - 1, classes)).amin(2)
        log_scores, queries = top_k(top - logits.logsumexp(2), count)
        return log_scores.exp(), queries, take(first, queries)

    def _frame(self, images: ImageBatch) -> Tensor:
        """Return the image's size, which the position embedding spans, or with `square` the square around it."""
        height, width = images.sizes.unbind(1)
        if self.resize_rule == "square":
            longer, full = torch.maximum(height, width), constant(self.inputs.max_size, height)
            # Resizing rounds down, so an image of the full size can be a pixel short.
            height = width = torch.where(longer + 1 == full, full, longer)
        return torch.stack([width, height, width, height], 1)[:, None].float()

    def _layers(self, images: ImageBatch, every_layer: bool) -> Predictions:
        with step_part("backbone"):
            maps = self.backbone.model(self.normalize(images))
            features = self.input_projection(getattr(maps, "feature_maps", maps)[-1])
        with step_part("encoder"):
            sides = zip(images.sizes.unbind(1), images.pixels.shape[2:], features.shape[2:], strict=True)
            rows, columns = (_inside(*each) for each in sides)
            inside = (rows[:, :, None] & columns[:, None]).flatten(1)[:, None, None]
            down, across = torch.broadcast_tensors(self._waves(rows)[:, :, None], self._waves(columns)[:, None])
            places = torch.cat([down, across], 3).flatten(1, 2)
            mask = torch.where(inside, constant(0, places), constant(-math.inf, places))
            memory = self.encoder(
                inputs_embeds=features.flatten(2).transpose(1, 2),
                attention_mask=mask,
                spatial_position_embeddings=places,
            ).last_hidden_state
        with step_part("decoder"):
            queries = self.query_position_embeddings.weight.expand(len(memory), -1, -1)
            decoded = self.decoder(
                inputs_embeds=torch.zeros_like(queries),
                encoder_hidden_states=memory,
                encoder_attention_mask=mask,
                spatial_position_embeddings=places,
                object_queries_position_embeddings=queries,
            )
            states = decoded.last_hidden_state[:, None]
            if every_layer:
                states = torch.cat([decoded.intermediate_hidden_states[:-1].transpose(0, 1), states], 1)
        with step_part("heads"):
            return Predictions(self.class_labels_classifier(states).float(), self.bbox_predictor(states).sigmoid())

    def _waves(self, inside: Tensor) -> Tensor:
        """Return the sine embedding of one axis, [B, cells, d_model / 2]. The image, not the canvas, spans a turn."""
        turns = (positions(inside.shape[1], inside) + 1).float() / (inside.float().sum(1, keepdim=True) + 1e-6)
        pairs = self.config.d_model // 4
        angles = turns[:, :, None] * turns.new_tensor([math.tau / _TEMPERATURE ** (i / pairs) for i in range(pairs)])
        return torch.stack([angles.sin(), angles.cos()], 3).flatten(2)


def _inside(image: Tensor, canvas: int, cells: int) -> Tensor:
    """Return whether each cell's first pixel lies inside the image along one axis, as [B, cells]."""
    return positions(cells, image) * canvas < image[:, None] * cells
