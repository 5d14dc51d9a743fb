"""torchvision's semantic segmentation models, whose shapes are static already, without their CPU fallbacks."""

import torch
from torch import Tensor, nn
from torchvision.models import segmentation

from tpu_detection.backend import constant, is_static
from tpu_detection.errors import InputError
from tpu_detection.models.common.losses import class_loss
from tpu_detection.ops.rewrites import tpu_rewrites


class Segmenter(nn.Module):
    ignore_index: int = 255
    """The label of pixels that the loss leaves out."""

    def forward(self, images: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        """Return torchvision's dict of logits or, given labels [B, H, W], each cross-entropy as `loss_<key>`."""
        with tpu_rewrites(images.device):
            outputs = super().forward(images)
        if labels is None:
            return outputs
        return {f"loss_{key}": self._loss(logits, labels) for key, logits in outputs.items()}

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        batch, classes, *size = logits.shape
        if list(labels.shape) != [batch, *size] or labels.is_floating_point():
            raise InputError(
                f"labels are {labels.dtype} {list(labels.shape)}. Pass integers of shape {[batch, *size]}."
            )
        labels = labels.int()
        counted = labels != constant(self.ignore_index, labels)
        unknown = counted & ((labels < constant(0, labels)) | (labels >= constant(classes, labels)))
        if not is_static(labels.device) and not torch.compiler.is_compiling() and unknown.any():
            raise InputError(
                f"Image {int(unknown.nonzero()[0, 0])} has the label {int(labels[unknown][0])}, but the model has "
                f"{classes} classes and ignores only {self.ignore_index}. Fix the label, or set model.ignore_index."
            )
        labels, counted, unknown = (each.to(logits.device) for each in (labels, counted, unknown))
        # Labels that are already on XLA cannot be read without ending the graph, so a wrong one shows as NaN.
        return torch.where(unknown.any(), torch.nan, class_loss(logits.movedim(1, -1), labels, counted))


class FCN(Segmenter, segmentation.FCN):
    pass


class DeepLabV3(Segmenter, segmentation.DeepLabV3):
    pass


class LRASPP(Segmenter, segmentation.LRASPP):
    pass
