"""Turn padded detections into torchvision's list of dicts, on the host."""

from collections.abc import Sequence

from torch import Tensor
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints, paste_masks_in_image
from torchvision.models.detection.transform import resize_boxes, resize_keypoints

from tpu_detection.core.canvas import Size
from tpu_detection.core.structures import Instances
from tpu_detection.ops.window_masks import probabilities_in_image


def unpad(detections: Instances, sizes: Sequence[Size], original_sizes: Sequence[Size]) -> list[dict[str, Tensor]]:
    """Return each image's real detections in its original pixels. Masks stay [n, 1, h, w]; see `pasted`."""
    assert detections.labels is not None and detections.scores is not None
    results = []
    for row, (size, original_size) in enumerate(zip(sizes, original_sizes, strict=True)):
        real = detections.valid[row]
        boxes = detections.boxes[row, real]
        result = {
            "boxes": resize_boxes(boxes, size, original_size),
            "labels": detections.labels[row, real].long(),
            "scores": detections.scores[row, real],
        }
        if detections.masks is not None:
            result["masks"] = detections.masks[row, real][:, None]
        if detections.mask_windows is not None:
            result["mask_windows"] = resize_boxes(detections.mask_windows[row, real], size, original_size)
        if detections.keypoints is not None:
            keypoints, scores = heatmaps_to_keypoints(detections.keypoints[row, real], boxes)
            result["keypoints"] = resize_keypoints(keypoints, size, original_size)
            result["keypoints_scores"] = scores
        results.append(result)
    return results


def pasted(result: dict[str, Tensor], size: Size) -> dict[str, Tensor]:
    """Return one of `unpad`'s results with its masks as probabilities in the whole image, [n, 1, height, width]."""
    result = dict(result)
    if (windows := result.pop("mask_windows", None)) is not None:
        result["masks"] = probabilities_in_image(result["masks"][:, 0], windows, size)[:, None]
    elif "masks" in result:
        result["masks"] = paste_masks_in_image(result["masks"], result["boxes"], size)
    return result
