"""Detect in two passes: the boxes first, and then the masks and keypoints of any of their slots."""

from collections.abc import Mapping
from typing import TypeGuard

from torch import Tensor

from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.models.detector import Detector
from tpu_detection.models.rcnn.masked_norm import uses_batch_statistics
from tpu_detection.models.rcnn.model import FasterRCNN, GeneralizedRCNN, KeypointRCNN, MaskRCNN, Packing
from tpu_detection.models.rcnn.roi_heads import RoIHeads
from tpu_detection.models.rcnn.scene import Scene
from tpu_detection.ops.pyramid import Pyramid


def has_two_passes(model: Detector) -> TypeGuard[GeneralizedRCNN]:
    """Tell whether two passes give what a call of the model gives, and skip no code of the user's."""
    if not isinstance(model, GeneralizedRCNN) or type(model) not in (FasterRCNN, MaskRCNN, KeypointRCNN):
        return False
    heads = model.roi_heads
    is_changed = type(heads) is not RoIHeads or any(
        part._forward_hooks or part._forward_pre_hooks or vars(part).keys() & {"forward", "forward_padded", "detect"}
        for part in (model, heads)
    )
    return model.outputs.task != "box" and not is_changed and not uses_batch_statistics(heads)


def first_pass(
    model: GeneralizedRCNN, images: ImageBatch, pack: Packing = Pyramid.for_heads
) -> tuple[Instances, Mapping[str, Tensor]]:
    """Return the detections without masks or keypoints, and the feature maps."""
    model.check_changes()
    features = model._features(images, pack)
    proposals, _ = model.rpn(images, features, None)
    return model.roi_heads(images, features, proposals, boxes_only=True), dict(features.maps)


def second_pass(
    model: GeneralizedRCNN, images: ImageBatch, maps: Mapping[str, Tensor], found: Instances, pack: Packing = Pyramid.of
) -> tuple[Tensor | None, Tensor | None]:
    """Return the masks and the keypoints' heatmaps of `found`."""
    return model.roi_heads.masks_and_heatmaps(Scene(images, pack(maps)), found)
