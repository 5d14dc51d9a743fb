"""Run a head on the RoIs of a batch."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torchvision.ops import MultiScaleRoIAlign

from tpu_detection.backend import runs_eagerly
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.models.rcnn.masked_norm import run_head
from tpu_detection.ops.pyramid import Pyramid


class Scene(NamedTuple):
    images: ImageBatch
    features: Pyramid

    def pool(self, rois: Instances, pooler: MultiScaleRoIAlign) -> Tensor:
        """Return the RoIs' features as [B * R, C, h, w]."""
        with step_part("pooling"):
            return self.features.pool(pooler, rois.boxes, self.images.pixels.shape[2]).flatten(0, 1)

    def predict(
        self,
        rois: Instances,
        pooler: MultiScaleRoIAlign,
        head: nn.Module,
        predictor: Callable[[Tensor, Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Return `predictor(features, valid, labels)` for the head's features of each RoI, as [B, R, ...].

        The filled slots must come first. A CPU or GPU runs the head on those alone, and gives zeros for the others.
        """
        assert rois.labels is not None

        def run(pooled: Tensor, valid: Tensor, labels: Tensor) -> Tensor:
            with step_part("heads"):
                return predictor(run_head(head, pooled, valid), valid, labels)

        if not runs_eagerly(rois.valid.device):
            return run(self.pool(rois, pooler), rois.valid.flatten(), rois.labels.flatten()).unflatten(
                0, rois.valid.shape
            )
        chosen = rois.valid.clone()
        chosen[0, 0] |= ~chosen.any()  # Every weight needs a gradient, for the other processes to add theirs to.
        images, slots = chosen.nonzero(as_tuple=True)
        used = int(slots.max()) + 1
        pooled = self.pool(first_slots(rois, used), pooler).index_select(0, images * used + slots)
        found = run(pooled, rois.valid[images, slots], rois.labels[images, slots])
        return found.new_zeros((*chosen.shape, *found.shape[1:])).index_put((images, slots), found)


def first_slots(rois: Instances, count: int | None) -> Instances:
    return Instances._make(None if field is None else field[:, :count] for field in rois)
