"""The detectors. They take torchvision's constructors, settings and state dicts by subclassing its classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models import detection
from torchvision.models.detection import generalized_rcnn

from tpu_detection.core.canvas import Size
from tpu_detection.core.stages import stage
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.common.transform import normalize
from tpu_detection.models.list_api import pad_inputs, run_on_lists
from tpu_detection.models.rcnn.part_checks import check_parts
from tpu_detection.models.rcnn.part_conversion import make_static
from tpu_detection.ops.boxes import fill_padding
from tpu_detection.ops.pyramid import Pyramid
from tpu_detection.ops.rewrites import xla_rewrites


class GeneralizedRCNN(generalized_rcnn.GeneralizedRCNN):
    """Backbone, RPN and RoI heads as one graph whose shapes depend only on those of its input."""

    canvases: Sequence[Size] | None = None
    """The (height, width) sizes that lists of images are padded to. None derives them from `transform`."""
    canvas_fallback: bool = False
    """Whether a batch that fits none of `canvases` gets a default one, instead of an error. `load` sets it."""
    object_slots: int = 128
    """The objects an image that lists of targets are padded to. It doubles when an image has more."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, make_static(name, value) if name in ("rpn", "roi_heads") else value)

    def forward(self, images: Any, targets: Any = None) -> Any:
        """Losses in training mode, detections otherwise.

        With lists of images and targets this behaves as torchvision's detectors do. With an `ImageBatch` and
        `Instances` it is `forward_padded`.
        """
        if isinstance(images, ImageBatch):
            return self.forward_padded(images, targets)
        return run_on_lists(self, images, targets)

    def pad(
        self, images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]] | None = None
    ) -> tuple[ImageBatch, Instances | None]:
        """Check, resize and pad torchvision's lists on the host, for a call on padded batches."""
        return pad_inputs(self, images, targets)

    def forward_padded(self, images: ImageBatch, targets: Instances | None = None) -> dict[str, Tensor] | Instances:
        """The static core. It neither resizes nor checks values, and its detections are in canvas pixels."""
        if not torch.compiler.is_dynamo_compiling():  # Dynamo cannot tell whose method a part has.
            check_parts(self)
        gt = self._ground_truth(targets) if self.training else None
        with xla_rewrites(self, images.pixels.device):
            with stage("backbone"):
                maps = self.backbone(normalize(self.transform, images))
            with stage("pooling"):
                features = Pyramid.for_heads({"0": maps} if isinstance(maps, Tensor) else maps)
            proposals, rpn_losses = self.rpn(images, features, gt)
            result = self.roi_heads(images, features, proposals, gt)
        return {**result, **rpn_losses} if self.training else result

    def _ground_truth(self, targets: Instances | None) -> Instances:
        if targets is None:
            raise InputError("In training mode the model needs targets. Call model.eval() first to get detections.")
        needed = {
            "labels": True,
            "masks": self.roi_heads.has_mask(),
            "keypoints": self.roi_heads.has_keypoint(),
        }
        for field, is_needed in needed.items():
            if is_needed and getattr(targets, field, None) is None:
                raise InputError(f"This model trains on {field}. Pass targets as Instances that have them.")
        return targets._replace(boxes=fill_padding(targets.boxes, targets.valid))


class FasterRCNN(detection.FasterRCNN, GeneralizedRCNN):
    """Faster R-CNN, with the arguments of `torchvision.models.detection.FasterRCNN`."""


class MaskRCNN(detection.MaskRCNN, FasterRCNN):
    """Mask R-CNN, with the arguments of `torchvision.models.detection.MaskRCNN`."""


class KeypointRCNN(detection.KeypointRCNN, FasterRCNN):
    """Keypoint R-CNN, with the arguments of `torchvision.models.detection.KeypointRCNN`."""
