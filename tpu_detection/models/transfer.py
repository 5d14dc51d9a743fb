"""Load weights that were trained for other classes, or in a model that differs in some layers."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from tpu_detection.core.class_names import matching_labels
from tpu_detection.errors import InputError
from tpu_detection.models.common.standalone import for_channels
from tpu_detection.models.detector import Detector

logger = logging.getLogger(__name__)

COUNTER = "num_batches_tracked"
_COCO_CLASSES = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
_LEAST_LOADED = 0.5
"""The share of a model's tensors below which the weights are taken to be another model's."""
_NAMED = 12
_LEARNED_QUERIES = ("query_position_embeddings.weight", "query_feat.weight", "reference_point_embed.weight")
"""DETR's and RF-DETR's tables, with a row for each query of each group."""


def transfer(
    model: Detector,
    state: Mapping[str, Tensor],
    source: str,
    theirs: Sequence[str] | None,
    ours: Sequence[str],
    other_model: str | None = None,
) -> None:
    """Load all of `state` that fits, and log what does not.

    theirs, ours: the names of labels 1, 2 and so on in `state`, if known, and in the model.
    other_model: the model that `state` comes from, if it is known to be another.
    """
    own = model.state_dict()
    state = _with_class_rows(model, for_first_convolution(model, state), source, theirs, ours)
    state |= _query_rows(model, state)
    reshaped = [key for key in state if key in own and state[key].shape != own[key].shape]
    way_out = "Name the model that they were trained in with --model, or use other weights."
    if other_model:
        way_out = f"They were trained in a {other_model}. Name that model instead, or use other weights."
    try:
        # Comparing keys would not do, since torchvision's layers also accept their older names.
        missing, unused = model.load_state_dict({**state, **{key: own[key] for key in reshaped}}, strict=False)
    except RuntimeError as error:
        fault = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"The weights {source} do not fit the model: {fault} {way_out}") from error
    faults = {"Of another shape, so they start anew": reshaped, "Not in the weights, so they start anew": missing}
    faults["Not in the model, so they are left out"] = unused
    listed = "".join(f"\n  {kind}: {_few(_layers(keys))}" for kind, keys in faults.items() if _layers(keys))
    if len(reshaped) + sum(COUNTER not in key for key in missing) > (1 - _LEAST_LOADED) * len(own):
        raise InputError(f"Most of the weights {source} do not fit the model. {way_out}{listed}")
    frozen = {key for key, each in model.named_parameters() if key.startswith("backbone.") and not each.requires_grad}
    if stuck := _layers(frozen.intersection([*reshaped, *missing])):
        raise InputError(
            f"The weights {source} do not fit frozen layers, which would stay random: {_few(stuck)}. Train the whole "
            f"backbone with model.trainable_backbone_layers. Or: {way_out}"
        )
    if listed:
        logger.warning("Some layers of %s do not fit the model.%s", source, listed)


def for_first_convolution(module: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state`, with an RGB first convolution adapted to the module's number of channels."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Conv2d):
            given = state.get(key := f"{name}.weight")
            if given is not None and given.dim() == 4 and given.shape[1] == 3 != layer.in_channels:
                return {**state, key: for_channels(given, layer.in_channels)}
            break
    return dict(state)


def _query_rows(model: Detector, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Resize the trained query tables to the model's. New queries are drawn with the old mean and spread."""
    own, queries, tables = model.state_dict(), model.most_objects, {}
    for key in _LEARNED_QUERIES:
        if queries and key in own and key in state and len(state[key]) != len(own[key]):
            groups, width = len(own[key]) // queries, own[key].shape[1]
            if state[key].shape[1:] == (width,) and len(state[key]) % groups == 0:
                old = state[key].float().unflatten(0, (groups, -1))
                spread, mean = torch.std_mean(old, 1, correction=0, keepdim=True)
                new = mean + spread * torch.randn(groups, queries, width)
                new[:, : old.shape[1]] = old[:, :queries]
                tables[key] = new.flatten(0, 1)
    return tables


def _with_class_rows(
    model: Detector, state: dict[str, Tensor], source: str, theirs: Sequence[str] | None, ours: Sequence[str]
) -> dict[str, Tensor]:
    """Return `state` with predictors for the model's classes, in which each known class keeps its trained rows."""
    own, count = model.state_dict(), model.outputs.num_classes
    widths = {
        key: width
        for key in own
        for layer, width in model.class_layers.items()
        if re.fullmatch(rf"(?:{layer})\.(weight|bias)", key)
        and key in state
        and state[key].shape[1:] == own[key].shape[1:]
    }
    if not widths or not count:
        return state
    first = next(iter(widths))
    their_count = len(theirs) + 1 if theirs else len(state[first]) * count // len(own[first])
    if model.background_has_a_row:
        theirs = theirs or (_COCO_CLASSES if their_count == len(_COCO_CLASSES) + 1 else ())
        widths = {key: each for key, each in widths.items() if len(state[key]) * count == len(own[key]) * their_count}
    pairs = matching_labels(ours, theirs or ())
    if not widths or (not pairs and all(own[key].shape == state[key].shape for key in widths)):
        if widths and ours:
            logger.info(
                "%s has as many classes as the data, but none of their names. Its classes are matched in order.", source
            )
        return state
    for key, width in widths.items():
        new, old = own[key].clone(), state[key].to(own[key].dtype)
        if model.background_has_a_row:
            rows, by_class = {0: 0, **pairs} if pairs else {}, old.unflatten(0, (-1, their_count, width))
            new.unflatten(0, (-1, count, width))[:, list(rows)] = by_class[:, list(rows.values())]
        else:
            rows = {label - 1: other - 1 for label, other in pairs.items()}
            # The rows after the last class, such as DETR's "no object", stay last.
            rows |= {row: row + len(old) - len(new) for row in range(count - 1, len(new)) if pairs}
            new[list(rows)] = old[list(rows.values())]
        state[key] = new
    _log_classes(pairs, source, ours)
    return state


def _log_classes(pairs: Mapping[int, int], source: str, ours: Sequence[str]) -> None:
    if not pairs:
        logger.info("%s was trained for other classes, so its predictors are replaced.", source)
    else:
        others = [repr(name) for label, name in enumerate(ours, 1) if label not in pairs]
        kept = _few(repr(ours[label - 1]) for label in pairs)
        logger.info("Classes kept from %s: %s.%s", source, kept, f" New: {_few(others)}." if others else "")


def _layers(keys: Iterable[str]) -> list[str]:
    return sorted({key.rpartition(".")[0] or key for key in keys if COUNTER not in key})


def _few(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
