"""Check whether the parts that users may swap can be made static, and read their sizes."""

from collections.abc import Iterator, Mapping

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision.models.detection import _utils, generalized_rcnn, roi_heads, rpn, transform
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from tpu_detection.core.structures import ImageBatch
from tpu_detection.errors import InputError
from tpu_detection.models.common.stock_checks import patched_functions, require_stock, skipped_code
from tpu_detection.models.rcnn.masked_norm import uses_batch_statistics

_HEADS = ("box_head", "mask_head", "mask_predictor", "keypoint_head", "keypoint_predictor")
_POOLERS = ("box_roi_pool", "mask_roi_pool", "keypoint_roi_pool")
_RPN_STEPS = ("forward", "assign_targets_to_anchors", "filter_proposals", "_get_top_n_idx", "compute_loss")
_ROI_STEPS = (
    "forward",
    "assign_targets_to_proposals",
    "subsample",
    "add_gt_proposals",
    "select_training_samples",
    "postprocess_detections",
)
_ROI_FUNCTIONS = (
    "fastrcnn_loss",
    "maskrcnn_loss",
    "maskrcnn_inference",
    "project_masks_on_boxes",
    "keypointrcnn_loss",
    "keypointrcnn_inference",
    "keypoints_to_heatmap",
    "heatmaps_to_keypoints",
)


def check_parts(model: nn.Module) -> None:
    """Refuse, by name, a part whose own code would be skipped or would see padding."""
    heads = model.get_submodule("roi_heads")
    generator = model.get_submodule("rpn").anchor_generator
    require_stock("rpn.anchor_generator", generator, AnchorGenerator, ("forward", "grid_anchors"))
    for name in _POOLERS:
        if (pooler := getattr(heads, name)) is not None:
            require_stock(f"roi_heads.{name}", pooler, MultiScaleRoIAlign, ("forward",))
    for name in _HEADS:
        if (head := getattr(heads, name)) is not None:
            _check_batch_norm(f"roi_heads.{name}", head)
    if uses_batch_statistics(heads.get_submodule("box_predictor")):
        raise InputError("roi_heads.box_predictor has batch norm, which would see padded RoIs. Move it to box_head.")


def ignored_changes(model: nn.Module) -> Iterator[str]:
    proposer, heads = model.get_submodule("rpn"), model.get_submodule("roi_heads")
    yield from skipped_code("model", model, generalized_rcnn.GeneralizedRCNN, ("forward", "eager_outputs"))
    yield from skipped_code("rpn", proposer, rpn.RegionProposalNetwork, _RPN_STEPS)
    yield from skipped_code("roi_heads", heads, roi_heads.RoIHeads, _ROI_STEPS)
    generator = proposer.anchor_generator
    yield from skipped_code(
        "rpn.anchor_generator", generator, AnchorGenerator, ("forward", "grid_anchors"), is_called=False
    )
    for name in _POOLERS:
        yield from skipped_code(
            f"roi_heads.{name}", getattr(heads, name), MultiScaleRoIAlign, ("forward",), is_called=False
        )
    yield from skipped_code("", None, _utils.BalancedPositiveNegativeSampler, ("__call__",))
    yield from patched_functions(roi_heads, *_ROI_FUNCTIONS)
    yield from patched_functions(transform, "paste_masks_in_image")
    for name, part in ("rpn", proposer), ("roi_heads", heads):
        if getattr(part.box_similarity, "__name__", None) != "box_iou":
            yield f"the replaced {name}.box_similarity"


def check_modes(model: nn.Module) -> None:
    for name in ("rpn", "roi_heads"):
        if model.get_submodule(name).training and not model.training:
            raise InputError(
                f"{name} is in training mode, in a model that is in eval mode. Call model.eval() for detections. For "
                "a validation loss, call the whole model in training mode under torch.no_grad()."
            )


def _check_batch_norm(name: str, module: nn.Module) -> None:
    if isinstance(module, _BatchNorm) or not uses_batch_statistics(module):
        return
    if type(module).forward is not nn.Sequential.forward:
        raise InputError(
            f"{name} is a {type(module).__name__} with batch norm inside, whose statistics would include padded "
            "RoIs. Build it from nn.Sequential, or use group norm or frozen batch norm."
        )
    for child_name, child in module.named_children():
        _check_batch_norm(f"{name}.{child_name}", child)


def output_count(predictor: nn.Module, layer: str) -> int | None:
    """Return the number of outputs of a stock predictor's last layer, or None for the user's own predictor."""
    last = getattr(predictor, layer, None)
    return getattr(last, "out_features", None) or getattr(last, "out_channels", None)


def require_padded(name: str, images: object, stock_arguments: Mapping[str, object]) -> None:
    if stock_arguments or not isinstance(images, ImageBatch):
        raise InputError(
            f"model.{name} takes padded batches here, not torchvision's arguments. To call the stages one by one, use "
            "tpu_detection.to_torchvision(model). For a validation loss, call the whole model in training mode under "
            "torch.no_grad()."
        )
