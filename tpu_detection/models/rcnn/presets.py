"""The `model` section that `train` chooses without a config."""

import logging
from typing import Any

from tpu_detection.config import Task, parse_config
from tpu_detection.core.canvas import round_up
from tpu_detection.errors import InputError
from tpu_detection.models import pretrained

logger = logging.getLogger(__name__)

_DETECTORS = {"box": "fasterrcnn", "mask": "maskrcnn", "keypoint": "keypointrcnn"}


def small_model(task: Task, most_objects: int, sizes: dict[str, int]) -> dict[str, Any]:
    """A ResNet-18 with few proposals, which a CPU can train."""
    crowding = round_up(most_objects + most_objects // 4, 20)
    proposals = max(100, 3 * crowding)
    return {
        "name": _DETECTORS[task],
        "backbone": "resnet18",
        # At full width the keypoint head costs seven times the mask head.
        "channels": 96 if task == "keypoint" else None,
        "weights_backbone": "timm/resnet18.a1_in1k",
        "options": {
            **sizes,
            "rpn_pre_nms_top_n_train": proposals + 400,
            "rpn_post_nms_top_n_train": proposals + 200,
            "rpn_pre_nms_top_n_test": proposals + 200,
            "rpn_post_nms_top_n_test": proposals,
            "box_batch_size_per_image": 64,
            "box_detections_per_img": crowding,
        },
    }


def large_model(task: Task, most_objects: int, sizes: dict[str, int]) -> dict[str, Any]:
    """torchvision's ResNet-50 detector with its COCO weights."""
    options = dict(sizes)
    if most_objects > 100:
        detections = round_up(most_objects, 100)
        options |= {
            "box_detections_per_img": detections,
            "rpn_post_nms_top_n_test": max(1000, 2 * detections),
        }
    model = {"name": f"{_DETECTORS[task]}_resnet50_fpn", "options": options}
    from_coco = model | {"weights": "COCO_V1"}
    try:
        pretrained.download(pretrained.detector_weights(parse_config({"model": from_coco}, "The model").model))
    except InputError as error:
        logger.warning("Starting from an ImageNet backbone, as COCO weights are out of reach: %s", error.__cause__)
        return model | {"weights_backbone": "timm/resnet50.a1_in1k"}
    return from_coco
