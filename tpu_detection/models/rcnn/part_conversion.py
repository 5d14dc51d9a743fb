"""Swap torchvision's RPN and RoI heads for ours and back. Weights and settings carry over by name."""

from dataclasses import fields
from typing import Any

from torch import nn
from torchvision.models.detection import _utils, roi_heads, rpn
from torchvision.ops import box_iou

from tpu_detection.errors import InputError
from tpu_detection.models.common.box_coder import BoxCoder
from tpu_detection.models.common.matcher import Matcher
from tpu_detection.models.common.reclass import with_class
from tpu_detection.models.common.stock_checks import require_stock
from tpu_detection.models.rcnn.roi_heads import RoIHeads
from tpu_detection.models.rcnn.rpn import RegionProposalNetwork
from tpu_detection.models.rcnn.sampler import Sampler

# For each attribute: torchvision's class, then ours.
_MODULES: dict[str, tuple[type, type]] = {
    "rpn": (rpn.RegionProposalNetwork, RegionProposalNetwork),
    "roi_heads": (roi_heads.RoIHeads, RoIHeads),
}
_HELPERS: dict[str, tuple[type, type]] = {
    "box_coder": (_utils.BoxCoder, BoxCoder),
    "proposal_matcher": (_utils.Matcher, Matcher),
    "fg_bg_sampler": (_utils.BalancedPositiveNegativeSampler, Sampler),
}


def make_static(name: str, module: Any) -> nn.Module:
    """Return our version of an `rpn` or `roi_heads`. It shares the layers of `module`, which stays as it is."""
    stock, ours = _MODULES[name]
    if isinstance(module, ours):
        return module  # type: ignore[return-value]
    require_stock(name, module, stock, _methods(stock))
    if module.box_similarity is not box_iou:
        raise InputError(f"{name}.box_similarity is not box_iou, the only overlap that the static matcher has.")
    static: nn.Module = with_class(module, ours)
    convert_helpers(name, static)
    return static


def convert_helpers(name: str, part: nn.Module) -> None:
    """Replace torchvision's box coder, matcher and sampler in `part` by ours, with the same settings."""
    for attribute, (stock_helper, our_helper) in _HELPERS.items():
        if not isinstance(helper := getattr(part, attribute), our_helper):
            require_stock(f"{name}.{attribute}", helper, stock_helper, _methods(stock_helper))
            setattr(part, attribute, our_helper(**_settings(helper, our_helper)))


def make_stock(name: str, module: nn.Module) -> nn.Module:
    """Undo `make_static`."""
    stock, ours = _MODULES[name]
    require_stock(name, module, ours, _methods(ours))
    restored: nn.Module = with_class(module, stock)
    for attribute, (stock_helper, our_helper) in _HELPERS.items():
        setattr(restored, attribute, stock_helper(**_settings(getattr(module, attribute), our_helper)))
    return restored


def _methods(cls: type) -> tuple[str, ...]:
    return tuple(name for name, value in vars(cls).items() if callable(value) and name != "__init__")


def _settings(helper: object, our_class: type) -> dict[str, Any]:
    return {field.name: getattr(helper, field.name) for field in fields(our_class)}
