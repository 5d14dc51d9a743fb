"""What DETR and its successors share: transformers' layers, its form of boxes, and detections without NMS."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tpu_detection.backend import constant
from tpu_detection.config.families.detr import FAMILY, Resize
from tpu_detection.core.specs import InputSpec, OutputSpec
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.common.stock_checks import hooks_of, refuse
from tpu_detection.models.detector import Detector
from tpu_detection.models.detr.changes import patched_losses, patched_model
from tpu_detection.models.detr.layers import frozen_norm, replace_layers, static_calls
from tpu_detection.models.detr.sets import Objects, centres, corners
from tpu_detection.ops.boxes import clip_boxes, fill_padding
from tpu_detection.ops.division import floor_divide
from tpu_detection.ops.select import take
from tpu_detection.ops.top_k import top_k


class SetDetector(Detector):
    """A detector that takes over the layers of `stock`, a transformers model. Its class 0 is our label 1."""

    stock_heads: ClassVar[tuple[str, ...]] = ()
    """The layers that transformers keeps outside its inner `model`."""
    has_masks: ClassVar[bool] = False
    background_has_a_row = False
    score_threshold = 0.0
    training_queries: int | None = None
    """The number of queries in a step without a crowded image, if the model picks its queries."""
    backbone: Any
    decoder: Any

    def __init__(self, stock: Any, inputs: InputSpec, resize: Resize) -> None:
        super().__init__()
        refuse(patched_model(stock))
        self.config, self.inputs, self.resize_rule = stock.config, inputs, resize
        self.config._attn_implementation = "eager"
        self.detections_per_img = self.most_objects = self.config.num_queries
        self.optimizer_settings = FAMILY.models[self.model_name].optimizer
        for name, part in [*stock.model.named_children(), *((name, getattr(stock, name)) for name in self.stock_heads)]:
            self.add_module(name, part)
        replace_layers(self, "FrozenBatchNorm2d", frozen_norm)

    @property
    def model_name(self) -> str:
        """Return the model's name in a config."""
        return str(self.config.model_type)

    @property
    def outputs(self) -> OutputSpec:  # type: ignore[override]
        detections = min(self.detections_per_img, self.config.num_queries)
        return OutputSpec(self.config.num_labels + 1, detections, masks=self.has_masks, mask_windows=self.has_masks)

    def losses(self, images: ImageBatch, targets: Instances) -> dict[str, Tensor]:
        with static_calls(images.pixels.device):
            return self.set_losses(images, self.objects_of(images, targets))

    def objects_of(self, images: ImageBatch, targets: Instances) -> Objects:
        assert targets.labels is not None
        valid = targets.valid & (targets.labels > constant(0, targets.labels))
        boxes = centres((targets.boxes / self._frame(images)).unbind(2))
        return Objects(boxes, torch.where(valid, targets.labels - 1, constant(0, targets.labels)), valid)

    def detect(self, images: ImageBatch) -> Instances:
        with static_calls(images.pixels.device):
            logits, boxes = self.predict(images)
        return self.select(images, logits, boxes)[0]

    def select(self, images: ImageBatch, logits: Tensor, boxes: Tensor) -> tuple[Instances, Tensor]:
        """Return the detections among `predict`'s results, and the query of each."""
        with step_part("selection"):
            scores, queries, classes = self.best(logits.float(), self.outputs.max_detections)
            boxes = clip_boxes(torch.stack(list(corners(take(boxes, queries))), 2) * self._frame(images), images.sizes)
            valid = scores > constant(self.score_threshold, scores)
            return Instances(fill_padding(boxes, valid), valid, classes + 1, torch.where(valid, scores, 0)), queries

    def check_changes(self) -> None:
        refuse(["the hook on backbone"] if hooks_of(self.backbone) else [])
        if self.training:
            self.check_for_trainer()

    def check_for_trainer(self) -> None:
        refuse(patched_losses(self.model_name))

    def set_losses(self, images: ImageBatch, objects: Objects) -> dict[str, Tensor]:
        """Return each of transformers' kinds of loss, weighted and summed over the layers."""
        raise NotImplementedError

    def predict(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        """Return the last layer's logits [B, Q, K] and boxes [B, Q, 4]."""
        raise NotImplementedError

    def best(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores, queries and classes of the best pairs of query and class."""
        found, pairs = top_k(logits.flatten(1), count)
        queries = floor_divide(pairs, logits.shape[2])
        return found.sigmoid(), queries, pairs - queries * logits.shape[2]

    def best_cells(self, scores: Tensor) -> Tensor:
        """Return the cells that become queries. scores: [rows, cells]."""
        if (cells := scores.shape[1]) < (queries := self.config.num_queries):
            raise InputError(f"These images give {cells} cells, and the model has {queries} queries. Use larger ones.")
        return top_k(scores.detach().float(), queries)[1]

    def require_cells(self, strides: Sequence[int]) -> None:
        """Refuse an image size that leaves `best_cells` fewer cells than queries. strides: the feature maps'."""

        def cells(height: int, width: int) -> int:
            return sum(math.ceil(height / stride) * math.ceil(width / stride) for stride in strides)

        height, width, step = self.inputs.min_sizes[-1], self.inputs.max_size, self.inputs.multiple
        if cells(height, width) < (queries := self.config.num_queries):
            least = next(side for side in itertools.count(step, step) if cells(side, side) >= queries)
            raise InputError(
                f"At {height}x{width} the feature maps have {cells(height, width)} cells, and the model picks its "
                f"{queries} queries among them. Use an image size of {least} or more."
            )

    def _frame(self, images: ImageBatch) -> Tensor:
        """Return the width and height, as [B, 1, 4], that the model's boxes are fractions of.

        That is the canvas, however little of it the image fills: anchors and sampling points span the feature maps.
        """
        height, width = images.pixels.shape[2:]
        rows = images.sizes[:, :1].float()
        return torch.stack([torch.full_like(rows, side) for side in (width, height, width, height)], 2)
