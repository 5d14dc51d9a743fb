"""What the detector needs to know about parts that users may swap: whether they can be static, and their sizes."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

from tpu_detection.errors import InputError
from tpu_detection.models.rcnn.masked_norm import uses_batch_statistics

_HEADS = ("box_head", "mask_head", "mask_predictor", "keypoint_head", "keypoint_predictor")
_TRANSFORM_STEPS = ("forward", "normalize", "batch_images", "postprocess")


def check_parts(model: nn.Module) -> None:
    """Refuse, by name, a part whose own code would be skipped or would see padding."""
    heads = model.get_submodule("roi_heads")
    require_stock("transform", model.transform, GeneralizedRCNNTransform, _TRANSFORM_STEPS)
    generator = model.get_submodule("rpn").anchor_generator
    require_stock("rpn.anchor_generator", generator, AnchorGenerator, ("forward", "grid_anchors"))
    for name in ("box_roi_pool", "mask_roi_pool", "keypoint_roi_pool"):
        if (pooler := getattr(heads, name)) is not None:
            require_stock(f"roi_heads.{name}", pooler, MultiScaleRoIAlign, ("forward",))
    for name in _HEADS:
        if (head := getattr(heads, name)) is not None:
            _check_batch_norm(f"roi_heads.{name}", head)
    if uses_batch_statistics(heads.get_submodule("box_predictor")):
        raise InputError("roi_heads.box_predictor has batch norm, which would see padded RoIs. Move it to box_head.")


def require_stock(name: str, part: object, stock: type, methods: tuple[str, ...]) -> None:
    if not isinstance(part, stock):
        fault = f"is a {type(part).__name__}"
    elif changed := [method for method in methods if _is_custom(part, stock, method)]:
        fault = f"is a {type(part).__name__} with its own {', '.join(changed)}"
    else:
        return
    raise InputError(
        f"{name} {fault}, which cannot be made static: tpu_detection reads this part's settings and runs its own "
        f"code in its place. Use torchvision's {stock.__name__} there."
    )


def _is_custom(part: object, stock: type, method: str) -> bool:
    function = getattr(getattr(part, method), "__func__", None)
    is_ours = getattr(function, "__module__", "").startswith("tpu_detection.")
    return function is not getattr(stock, method) and not is_ours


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
    """The outputs of a stock predictor's last layer. None for a predictor of the user's own."""
    last = getattr(predictor, layer, None)
    return getattr(last, "out_features", None) or getattr(last, "out_channels", None)
