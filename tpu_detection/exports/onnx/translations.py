"""Translate the ops that PyTorch's exporter cannot into ONNX's own."""

from collections.abc import Callable
from typing import Any

import onnx
import torch
from onnxscript import opset18 as op

import tpu_detection.ops.suppression  # noqa: F401  It defines the custom ops.

_FLOAT, _INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


def _nms_keep(boxes: Any, valid: Any, groups: Any, threshold: float) -> Any:
    count = op.Shape(boxes, start=1, end=2)
    ranks = op.Cast(op.Range(op.Squeeze(count), op.Constant(value_int=0), op.Constant(value_int=-1)), to=_FLOAT)
    kept = _survivors(boxes, ranks, valid, groups, threshold, count)
    places = op.Gather(kept, _integers(0, 2), axis=1)
    return op.ScatterND(op.And(valid, op.Not(valid)), places, op.GatherND(valid, places))


def _nms_top(boxes: Any, scores: Any, valid: Any, groups: Any, threshold: float, limit: int) -> Any:
    """Translate `nms_top`, for a batch of one image."""
    kept = _survivors(boxes, scores, valid, groups, threshold, _integers(limit))
    filler = op.Expand(op.Shape(boxes, start=1, end=2), _integers(limit))
    padded = op.Concat(op.Gather(kept, op.Constant(value_int=2), axis=1), filler, axis=0)
    return op.Cast(op.Reshape(op.Slice(padded, _integers(0), _integers(limit)), _integers(1, limit)), to=_INT32)


def _survivors(boxes: Any, scores: Any, valid: Any, groups: Any, threshold: float, limit: Any) -> Any:
    """Run NMS, with the groups shifted apart so that none overlap. Return [K, 3] of row, 0 and box, best first."""
    step = op.Add(op.ReduceMax(boxes, keepdims=0), op.Constant(value_float=1.0))
    apart = op.Add(boxes, op.Mul(op.Unsqueeze(op.Cast(groups, to=_FLOAT), _integers(2)), step))
    scores = op.Unsqueeze(op.Where(valid, scores, op.Constant(value_float=-1.0)), _integers(1))
    limits = op.Constant(value_floats=[threshold]), op.Constant(value_floats=[-0.5])
    return op.NonMaxSuppression(apart, scores, limit, *limits)


def _integers(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


TRANSLATIONS: dict[Callable[..., Any], Any] = {
    torch.ops.tpu_detection.nms_keep.default: _nms_keep,
    torch.ops.tpu_detection.nms_top.default: _nms_top,
}
