"""Detect in every slot, but compute masks and keypoints only for some of them."""

from torch import Tensor

from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.models.common.detections import detect_objects
from tpu_detection.models.detector import Detector
from tpu_detection.models.rcnn.model import GeneralizedRCNN, Packing
from tpu_detection.models.rcnn.two_passes import first_pass, second_pass


def detect_in_slots(model: Detector, images: ImageBatch, slots: Tensor, pack: Packing) -> Instances:
    """Return the detections of a model that a config built. Its masks, windows and heatmaps are those of slots [n]."""
    if isinstance(model, GeneralizedRCNN):
        found, maps = first_pass(model, images, pack)
        chosen = Instances._make(None if field is None else field.index_select(1, slots) for field in found)
        masks, heatmaps = second_pass(model, images, maps, chosen, pack)
        return found._replace(masks=masks, keypoints=heatmaps)
    if model.outputs.mask_windows:  # This is RF-DETR-Seg, whose class cannot be imported without transformers.
        found = model.detect(images, slots)  # type: ignore[call-arg]
        assert found.mask_windows is not None
        return found._replace(mask_windows=found.mask_windows.index_select(1, slots))
    return detect_objects(model, images)
