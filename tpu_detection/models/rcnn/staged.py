"""An R-CNN as networks with work for the host between them, which is how the LiteRT export runs it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import MultiScaleRoIAlign

from tpu_detection.models.rcnn.model import GeneralizedRCNN
from tpu_detection.models.rcnn.roi_heads import LEAST_DETECTION_SIDE
from tpu_detection.ops.pyramid import level_areas


class Branch(NamedTuple):
    pooler: MultiScaleRoIAlign
    head: nn.Module
    predictor: Any


class StagedRcnn:
    def __init__(self, model: nn.Module) -> None:
        assert isinstance(model, GeneralizedRCNN)
        self._rpn, self._heads = model.rpn, model.roi_heads
        self.backbone, self.channels = model.backbone, vars(model.backbone)["out_channels"]
        self.proposal_head: RPNHead = model.rpn.head
        self.proposals: int = model.rpn.post_nms_top_n()
        self.branches = {
            task: Branch(*(getattr(self._heads, f"{task}_{part}") for part in ("roi_pool", "head", "predictor")))
            for task in ("box", "mask", "keypoint")
            if getattr(self._heads, f"{task}_roi_pool") is not None
        }

    def host_settings(self, depths: Sequence[int]) -> dict[str, Any]:
        """Return what the runner needs between the networks. depths: log2 of each pooled map's stride."""
        rpn, heads = self._rpn, self._heads

        def boxes(part: Any, least_side: float, limit: int) -> dict[str, Any]:
            coding = {"weights": part.box_coder.weights, "max_growth": part.box_coder.bbox_xform_clip}
            return coding | {"least_side": least_side, "nms_threshold": part.nms_thresh, "limit": limit}

        settings = {
            "proposals": boxes(rpn, rpn.min_size, rpn.post_nms_top_n())
            | {
                "anchors": [shapes.tolist() for shapes in rpn.anchor_generator.cell_anchors],
                "candidates": rpn.pre_nms_top_n(),
                "score_threshold": rpn.score_thresh,
            },
            "detections": boxes(heads, LEAST_DETECTION_SIDE, heads.detections_per_img),
        }
        for task, (pooler, _, _) in self.branches.items():
            settings[f"{task}_head"] = {
                "side": pooler.output_size[0],
                "samples": pooler.sampling_ratio,
                "scales": [2.0**-depth for depth in depths],
                "level_areas": level_areas(pooler, depths)[: len(depths) - 1],
            }
        return settings
