"""RF-DETR-Seg: RF-DETR with a mask for each query, which covers the whole canvas and not only the query's box."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpu_detection.backend.peers import batch_count
from tpu_detection.config.families.detr import Resize
from tpu_detection.core.canvas import Size
from tpu_detection.core.specs import InputSpec
from tpu_detection.core.step_parts import step_part
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.models.common.stock_checks import refuse
from tpu_detection.models.detr import sets
from tpu_detection.models.detr.changes import patched_model
from tpu_detection.models.detr.layers import static_calls
from tpu_detection.models.detr.mask_points import Lattice, least_certain, pair_costs, point_losses
from tpu_detection.models.detr.rf_detr import RfDetr
from tpu_detection.ops.hungarian import Matches
from tpu_detection.ops.random import uniform
from tpu_detection.ops.select import positions, take

# As in PointRend, this share of a loss's points are the least certain among three times as many as it has in all.
_UNCERTAIN_SHARE, _OVERSAMPLING = 0.75, 3


class RfDetrSeg(RfDetr):
    """Its other layers have the box model's names, so either model's weights can start the other."""

    has_masks = True

    def __init__(self, stock: Any, inputs: InputSpec, resize: Resize) -> None:
        refuse(patched_model(stock))
        super().__init__(stock.model, inputs, resize)
        self.blocks, self.spatial_features_proj = stock.blocks, stock.spatial_features_proj
        self.query_features_block, self.query_features_proj = stock.query_features_block, stock.query_features_proj
        self.segmentation_bias = stock.segmentation_bias
        self.draw_noise = uniform
        stride, ratio = self.config.mask_downsample_ratio, self.config.mask_point_sample_ratio
        if not 1 <= stride <= inputs.max_size or ratio < 1:
            raise InputError(
                f"mask_downsample_ratio is {stride} and mask_point_sample_ratio is {ratio}. Both must be at least 1, "
                "and the first no more than the image size."
            )

    @property
    def model_name(self) -> str:
        return "rf_detr_seg"

    def detect(self, images: ImageBatch, slots: Tensor | None = None) -> Instances:
        """Return the detections. With `slots`, the masks are those of these slots alone."""
        with static_calls(images.pixels.device):
            ((logits, boxes), states), _, features = self._layers(images, groups=1, every_layer=False)
            found, queries = self.select(images, logits[:, 0], boxes[:, 0])
            queries = queries if slots is None else queries.index_select(1, slots)
            with step_part("heads"):
                maps = self.spatial_features_proj(self._refined(features, images)[-1])
                masks = self._logits(take(states[:, 0], queries), maps.flatten(2).mT).unflatten(2, maps.shape[2:])
        height, width = images.pixels.shape[2:]
        windows = torch.stack([torch.full_like(found.boxes[..., 0], edge) for edge in (0, 0, width, height)], 2)
        return found._replace(masks=masks, mask_windows=windows)

    def losses(self, images: ImageBatch, targets: Instances) -> dict[str, Tensor]:
        with static_calls(images.pixels.device):
            return self._all_losses(images, targets)

    def _all_losses(self, images: ImageBatch, targets: Instances) -> dict[str, Tensor]:
        config, canvas = self.config, (images.pixels.shape[2], images.pixels.shape[3])
        objects = self.objects_of(images, targets)
        targets = targets._replace(valid=objects.valid)
        decoded, proposed, features = self._layers(images, config.group_detr, config.auxiliary_loss)
        stages = [decoded, proposed] if config.auxiliary_loss else [decoded]
        with step_part("heads"):
            plain, *refined = self._refined(features, images)
            layers = [self.spatial_features_proj(each) for each in refined[-decoded.states.shape[1] :]]
            # The encoder's queries read the map as it was before the blocks and the projection.
            layers += [plain.to(layers[0].dtype)] * config.auxiliary_loss
            maps = torch.stack([each.permute(0, 2, 3, 1) for each in layers], 1)
            states = torch.cat([each.states.float() for each in stages], 1)
        with step_part("matching"):
            shifts = self.draw_noise(len(maps), len(layers) * 6, maps.device).view(len(maps), -1, 3, 2)
            costs = self._mask_costs(states, maps, targets, canvas, shifts[:, :, 0])
        losses, matches = self._box_losses(sets.joined([each.found for each in stages]), objects, costs)
        with step_part("losses"):
            return losses | self._mask_losses(states, maps, targets, canvas, shifts[:, :, 1:], matches)

    def _refined(self, features: Tensor, images: ImageBatch) -> list[Tensor]:
        """Return the feature map at the masks' size, and then its state after each decoder layer's block."""
        size = [side // self.config.mask_downsample_ratio for side in images.pixels.shape[2:]]
        maps = [F.interpolate(features, size, mode="bilinear", align_corners=False)]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return maps

    def _logits(self, states: Tensor, features: Tensor) -> Tensor:
        """Return the mask logits [..., N, P] of queries [..., N, C], at points with the features [..., P, C]."""
        queries = self.query_features_proj(self.query_features_block(states))
        return (queries @ features.mT).float() + self.segmentation_bias

    def _mask_costs(self, states: Tensor, maps: Tensor, targets: Instances, canvas: Size, shifts: Tensor) -> Tensor:
        """Return the masks' part of the matching costs, [B, S, G, Q]."""
        config = self.config
        lattice = Lattice.of(max(maps.shape[2] * maps.shape[3] // config.mask_point_sample_ratio, 1), shifts)
        # Under no_grad, autocast would cache the head's weights without a gradient.
        logits = self._logits(states, lattice.features(maps)).detach()
        entropy, dice = pair_costs(logits, lattice.labels(targets, canvas))
        costs = config.mask_class_loss_coefficient * entropy + config.mask_dice_loss_coefficient * dice
        return costs.unflatten(3, (config.group_detr, -1)).transpose(2, 3).flatten(1, 2)

    def _mask_losses(
        self, states: Tensor, maps: Tensor, targets: Instances, canvas: Size, shifts: Tensor, matches: Matches
    ) -> dict[str, Tensor]:
        """Return the losses of each object's query in each set. The other queries' masks are not computed."""
        config, (batch, layers, height, width, channels) = self.config, maps.shape
        slots = positions(targets.valid.shape[1], maps)[:, None]
        owns = (matches.objects[:, :, None] == slots) & matches.matched[:, :, None]  # [B, S, G, Q]
        # A product, since the gradient of a gather is a scatter, which is slow on a TPU.
        own_states = owns.float() @ states.reshape(batch, -1, config.num_queries, channels)

        points = max(height, height * width // config.mask_point_sample_ratio)
        uncertain, candidates = int(_UNCERTAIN_SHARE * points), _OVERSAMPLING * points
        lattices = Lattice.of(candidates, shifts[:, :, 0]), Lattice.of(points - uncertain, shifts[:, :, 1])
        features = torch.cat([each.features(maps) for each in lattices], 2)
        labels = torch.cat([each.labels(targets, canvas) for each in lattices], 3)[:, :, None]
        logits = self._logits(own_states.float().view(batch, layers, -1, channels), features)
        logits = logits.unflatten(2, (config.group_detr, -1))
        always = torch.ones_like(logits[..., candidates:], dtype=torch.bool)
        chosen = torch.cat([least_certain(logits[..., :candidates], uncertain), always], 4)
        count = batch_count(targets.valid.float() * config.group_detr)
        entropy, dice = (
            sets.total(each.flatten(1, 2), owns.any(3)) / count for each in point_losses(logits, labels, chosen, points)
        )
        return {
            "loss_mask_ce": config.mask_class_loss_coefficient * entropy,
            "loss_mask_dice": config.mask_dice_loss_coefficient * dice,
        }
