"""The doctor's trials: the ops and a small Mask R-CNN on the device, beside the same on the CPU."""

import copy
import statistics
import time
from typing import Any

import torch
import torchvision
from torch import Tensor

from tpu_detection import ops
from tpu_detection.config import parse_config
from tpu_detection.engine.build import build_model
from tpu_detection.engine.step import InferenceStep, TrainStep
from tpu_detection.errors import InputError
from tpu_detection.ops.select import positions
from tpu_detection.runtime.audit import audit
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.structures import ImageBatch, Instances

_SIDE, _TIMED_STEPS = 96, 5
_OPTIONS = {"min_size": _SIDE, "max_size": _SIDE, "box_batch_size_per_image": 8, "box_detections_per_img": 4}
_PROPOSALS = {f"rpn_{stage}_nms_top_n_{mode}": 16 for stage in ("pre", "post") for mode in ("train", "test")}
_CONFIG = parse_config(
    {
        "model": {
            "name": "maskrcnn",
            "backbone": "resnet18",
            "channels": 16,
            # Never loaded. Naming weights freezes the backbone, which makes compiling quick.
            "weights_backbone": "DEFAULT",
            "trainable_backbone_layers": 0,
            "options": _OPTIONS | _PROPOSALS,
        }
    },
    "The doctor's model",
)
_REPORT_IT = "Please report this, with all of the output."


class Trials:
    """Each returns what it found, or raises an InputError. `open` comes first."""

    def open(self, name: str | None) -> str:
        # In fp32 a TPU is told to keep its products exact, so it should agree with the CPU.
        self._device = device = open_device(name, "fp32")
        note = ", which is XLA's CPU backend and not a TPU" if device.name == "xla" else ""
        return f"{device.chips} x {device.name} on {device.hosts.count} host(s){note}"

    def compare_ops(self) -> str:
        generator, device = torch.Generator().manual_seed(0), self._device.torch
        # Coordinates near 1000 show any rounding to bf16.
        corners = torch.rand(200, 2, generator=generator) * 200 + 800
        boxes = torch.cat([corners, corners + 20 + 60 * torch.rand(200, 2, generator=generator)], 1)
        scores, features = torch.rand(200, generator=generator), torch.rand(1, 8, 68, 68, generator=generator)
        pooled = ops.roi_align(features.to(device), [boxes.to(device)], 7, 1 / 16, 2).cpu()
        error = _require_close("RoIAlign", pooled, torchvision.ops.roi_align(features, [boxes], 7, 1 / 16, 2), 1e-4)
        kept = ops.nms(boxes.to(device), scores.to(device), 0.5).cpu()
        if not torch.equal(kept, torchvision.ops.nms(boxes, scores, 0.5)):
            raise InputError(f"NMS keeps other boxes than torchvision's. {_REPORT_IT}")
        return f"RoIAlign is within {error:.0e} of torchvision's, and NMS keeps the same {len(kept)} boxes"

    def compare_model(self) -> str:
        model, device, cpu = _model(), self._device, open_device("cpu", "fp32")
        self._step = TrainStep(copy.deepcopy(model), device, _CONFIG.optimizer)
        images, targets = _batch(model, 1)
        wanted = TrainStep(model, cpu, _CONFIG.optimizer)(images, targets, 0.0)
        self._batch = _batch(model, _rows(device))
        found = self._step(*self._batch, 0.0)
        losses = _require_close("The losses", found.losses.cpu(), wanted.losses, 1e-3)
        _require_close("The gradient", found.gradient_norm.cpu() / wanted.gradient_norm, torch.tensor(1.0), 1e-2)
        boxes = InferenceStep(self._step.model, device)(self._batch[0]).boxes
        error = _require_close("The boxes", boxes, InferenceStep(model, cpu)(images).boxes, 0.1)
        return f"losses are within {losses:.0e} of the CPU's, and boxes within {error:.0e} pixels"

    def time_steps(self) -> str:
        if not hasattr(self, "_batch"):
            raise InputError("The model above has to work first.")
        seconds = []
        with audit(lines=False) as report:
            for _ in range(_TIMED_STEPS):
                start = time.perf_counter()
                self._step(*self._batch, 1e-3).losses.cpu()
                seconds.append(time.perf_counter() - start)
        if report.compiles or report.fallback_count:
            raise InputError(f"Steady steps compiled or left the device. {_REPORT_IT}\n{report}")
        return f"{statistics.median(seconds) * 1000:.0f} ms a step of this tiny model, with no compile or fallback"


def _rows(device: Device) -> int:
    return device.chips // device.hosts.count


def _model() -> Any:
    torch.manual_seed(0)
    model = build_model(_CONFIG, 3, load_weights=False)
    # Untrained scores nearly tie, and rounding would then reorder them.
    torch.nn.init.normal_(model.rpn.head.cls_logits.weight, std=0.1)
    for sampler in (model.rpn.fg_bg_sampler, model.roi_heads.fg_bg_sampler):
        sampler.draw_keys = _fixed_keys
    return model


def _fixed_keys(like: Tensor) -> Tensor:
    """Devices draw different random numbers."""
    return (positions(like.shape[1], like).float() / like.shape[1]).expand(like.shape)


def _batch(model: Any, rows: int) -> tuple[ImageBatch, Instances]:
    """The same image in every row, so that the losses do not depend on the number of chips."""
    image = torch.rand(3, _SIDE, _SIDE, generator=torch.Generator().manual_seed(0))
    masks = torch.zeros(1, _SIDE, _SIDE, dtype=torch.uint8)
    masks[0, 21:70, 10:53] = 1
    target = {"boxes": torch.tensor([[10.0, 21, 53, 70]]), "labels": torch.tensor([1]), "masks": masks}
    return model.train().pad([image] * rows, [target] * rows)


def _require_close(name: str, found: Tensor, wanted: Tensor, tolerance: float) -> float:
    error = (found - wanted).abs().max().item()
    if not error <= tolerance:
        raise InputError(f"{name}: {error:.1e} away from the CPU's, where {tolerance:.0e} is allowed. {_REPORT_IT}")
    return error
