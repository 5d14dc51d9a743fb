"""Make an untrained R-CNN choose the same samples on every device, so that `doctor` can compare them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tpu_detection.core.structures import Instances
from tpu_detection.models.rcnn.model import GeneralizedRCNN
from tpu_detection.ops.select import positions


def make_repeatable(model: nn.Module) -> None:
    assert isinstance(model, GeneralizedRCNN)
    # Untrained scores nearly tie, and rounding would then reorder them.
    nn.init.normal_(model.rpn.head.cls_logits.weight, std=0.1)
    for sampler in (model.rpn.fg_bg_sampler, model.roi_heads.fg_bg_sampler):
        sampler.draw_keys = _fixed_keys  # type: ignore[method-assign]
    model.rpn.register_forward_hook(_fixed_proposals)


def _fixed_keys(like: Tensor) -> Tensor:
    """Return the same keys on every device, in place of random ones."""
    return (positions(like.shape[1], like).float() * (1 / like.shape[1])).expand(like.shape)


def _fixed_proposals(_: Any, inputs: tuple[Any, ...], outputs: tuple[Instances, Mapping[str, Tensor]]) -> Any:
    """Replace the proposals in training with boxes around the object, since bf16 would rank them differently."""
    if (gt := inputs[2]) is None:
        return outputs
    boxes = gt.boxes[:, :1] + positions(8, gt.boxes)[:, None] * 3.0
    return Instances(boxes, gt.valid[:, :1].expand(-1, 8)), outputs[1]
