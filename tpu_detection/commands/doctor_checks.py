"""The doctor's checks: the ops and a small Mask R-CNN must give the same results on the device as on the CPU."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torchvision
from torch import Tensor
from torch.utils import _pytree as pytree

from tpu_detection import ops
from tpu_detection.config import OptimizerConfig, parse_config
from tpu_detection.core.canvas import default_canvases
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.inference.step import InferenceStep
from tpu_detection.models.build import build_model
from tpu_detection.models.common.anchors import AnchorGrid
from tpu_detection.models.detector import Detector
from tpu_detection.models.rcnn.repeatable import make_repeatable
from tpu_detection.ops.pyramid import Pyramid, pool_pyramid
from tpu_detection.runtime.audit import audit
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.runtime.program import Program
from tpu_detection.training.step import TrainStep
from tpu_detection.wording import counted

Nest = TypeVar("Nest")

_SIDE, _STEPS = 96, 3
_OPTIONS = {"min_size": _SIDE, "max_size": _SIDE, "box_batch_size_per_image": 8, "box_detections_per_img": 4}
_PROPOSALS = {f"rpn_{stage}_nms_top_n_{mode}": 16 for stage in ("pre", "post") for mode in ("train", "test")}
SMALL_CONFIG = parse_config(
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
_PLAIN_SGD = OptimizerConfig(momentum=0, weight_decay=0)
"""Without momentum or weight decay, the optimiser's velocities are the gradients."""
_REPORT_IT = "Please report this, with all of the output."


class DeviceChecks:
    """The checks that run on the device. Call `open` first.

    Each check returns a sentence on what it found, or raises an InputError. Every chip gets different images.
    """

    def open(self, name: str | None) -> str:
        self.device = device = open_device(name, "fp32")
        self._cpu, self._rows = Device("cpu", "fp32", torch.device("cpu")), max(device.chips, 2)
        note = ", which is XLA's CPU backend and not a TPU" if device.front_end.runs_on_the_cpu_backend() else ""
        processes = counted(device.hosts.count, "process", "processes")
        return f"{device.chips} x {device.name} through {device.front_end.name}, in {processes}{note}"

    def compare_ops(self) -> str:
        generator, device = torch.Generator().manual_seed(0), self.device.torch
        # Coordinates near 1000 show any rounding to bf16.
        boxes = _random_boxes(generator, (200,), 200, 80) + 800
        scores, features = torch.rand(200, generator=generator), torch.rand(1, 8, 68, 68, generator=generator)
        with self.device.matmul_precision():
            pooled = ops.roi_align(features.to(device), [boxes.to(device)], 7, 1 / 16, 2).cpu()
            kept = ops.nms(boxes.to(device), scores.to(device), 0.5).cpu()
        error = _require_close("RoIAlign", pooled, torchvision.ops.roi_align(features, [boxes], 7, 1 / 16, 2), 1e-5)
        if not torch.equal(kept, torchvision.ops.nms(boxes, scores, 0.5)):
            raise InputError(f"NMS keeps other boxes than torchvision's. {_REPORT_IT}")
        return f"RoIAlign is within {error:.0e} of torchvision's, and NMS keeps the same {len(kept)} boxes"

    def compare_grids(self) -> str:
        canvases = [*default_canvases(800, 1333), (1024, 1024)]
        sizes = [(-(-h // stride), -(-w // stride)) for h, w in canvases for stride in (4, 8, 16, 32, 64, 128)]
        grids = [AnchorGrid(torch.zeros(3, 4), height, width, (1, 1)) for height, width in sizes]
        indices = [torch.arange(grid.total, dtype=torch.int32).repeat(self._own_count, 1) for grid in grids]
        found = self._run(self.device, lambda at: list(map(AnchorGrid.locate, grids, at)), indices)
        for grid, index, place in zip(grids, indices, found, strict=True):
            if not all(map(torch.equal, place, torch.unravel_index(index, (3, grid.height, grid.width)))):
                raise InputError(f"Anchors are misplaced on a grid of {grid.height}x{grid.width}. {_REPORT_IT}")
        return f"every anchor is in its place on the {len(grids)} grids of the default canvases"

    def compare_kernels(self) -> str:
        """Compare bf16 pooling with float32, at a size that needs several of the kernel's tiles and loop rounds."""
        pooler = torchvision.ops.MultiScaleRoIAlign(["0", "1"], 7, 2, canonical_scale=64, canonical_level=3)
        generator, rows = torch.Generator().manual_seed(self.device.hosts.index), self._own_count
        maps = [torch.randn(rows, 128, 80 // step, 96 // step, generator=generator) for step in (1, 2)]
        boxes = _random_boxes(generator, (rows, 400), 250, 100)

        def pool(maps: list[Tensor], boxes: Tensor) -> list[Tensor]:
            maps = [each.detach().requires_grad_() for each in maps]
            pooled = pool_pyramid(pooler, Pyramid.for_heads(dict(zip("01", maps, strict=True))), boxes, 320)
            return [pooled.detach(), *torch.autograd.grad(pooled, maps, pooled.detach())]

        found, wanted = self._run(self.device.at_precision("bf16"), pool, maps, boxes), pool(maps, boxes)
        error = max(
            _require_close(f"Pooling in bf16, on this host's image {row}", ours[row], theirs[row], 0.01)
            for ours, theirs in zip(found, wanted, strict=True)
            for row in range(rows)
        )
        return f"pooling in bf16 and its gradient are within {error:.1%} of float32's, on every chip"

    def compare_model(self) -> str:
        model = _model()
        images, _ = _batch(model, self._rows, 0)
        found = InferenceStep(copy.deepcopy(model), self.device)(self._own(images)).boxes
        boxes = _require_close("The boxes", found, self._own(InferenceStep(model, self._cpu)(images).boxes), 1e-3)
        # torch_xla computes a convolution's gradients at default precision, whatever it is told.
        losses, gradient = self._compare_training(self.device, 1e-3, 2e-2)
        return (
            f"in fp32 the losses are within {losses:.0e} of the CPU's, the gradient {gradient:.0e}, boxes {boxes:.0e}"
        )

    def compare_bf16(self) -> str:
        losses, gradient = self._compare_training(self.device.at_precision("bf16"), 0.02, 0.1)
        return f"in bf16 the losses are within {losses:.1%} of float32's, and the gradient {gradient:.1%}"

    def compare_replay(self) -> str:
        device, lr = self.device.at_precision("bf16"), 1e-3
        replayed, traced = (TrainStep(_model(), device, _PLAIN_SGD) for _ in range(2))
        batches = [self._own(_batch(_model(), self._rows, seed)) for seed in range(_STEPS)]
        replayed(*batches[0], lr)
        with audit(lines=False) as report:
            found = [replayed(*batch, lr) for batch in batches[1:]][-1].losses.cpu()
        if report.compiles or report.fallback_count:
            raise InputError(f"Steady steps compiled or left the device. {_REPORT_IT}\n{report}")
        for batch in batches:
            with device.matmul_precision():  # A new program has nothing to replay.
                program = Program(traced.compute, traced.state, device.torch)
                wanted = program(*device.upload(batch), torch.tensor([lr, 1]))
        _require_close("A replayed step's losses", found, wanted.losses.cpu(), 0.005)
        error = _require_close("A replayed step's gradient", _gradient(replayed), _gradient(traced), 0.03)
        return f"a replayed step's gradient is within {error:.1%} of a traced one's, with no compile or fallback"

    @property
    def _own_count(self) -> int:
        return self._rows // self.device.hosts.count

    def _own(self, batch: Nest) -> Nest:
        start = self.device.hosts.index * self._own_count
        return pytree.tree_map_only(Tensor, lambda each: each[start : start + self._own_count], batch)

    def _run(self, device: Device, function: Callable[..., Any], *inputs: Any) -> Any:
        with device.matmul_precision(), device.computing():
            return device.download(Program(function, [], device.torch)(*device.upload(inputs)))

    def _compare_training(self, device: Device, loss_error: float, gradient_error: float) -> tuple[float, float]:
        batch = _batch(_model(), self._rows, 0)
        ours, theirs = TrainStep(_model(), device, _PLAIN_SGD), TrainStep(_model(), self._cpu, _PLAIN_SGD)
        found, wanted = ours(*self._own(batch), 0.0).losses.cpu(), theirs(*batch, 0.0).losses
        return (
            _require_close(f"The losses in {device.precision}", found / wanted, wanted / wanted, loss_error),
            _require_close(f"The gradient in {device.precision}", _gradient(ours), _gradient(theirs), gradient_error),
        )


def _random_boxes(generator: torch.Generator, shape: tuple[int, ...], spread: float, longest: float) -> Tensor:
    corners = torch.rand(*shape, 2, generator=generator) * spread
    return torch.cat([corners, corners + longest * (1 + 3 * torch.rand(*shape, 2, generator=generator)) / 4], -1)


def _model() -> Detector:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = build_model(SMALL_CONFIG, 3, load_weights=False)
        make_repeatable(model)
    return model


def _batch(model: Detector, rows: int, seed: int) -> tuple[ImageBatch, Instances]:
    generator = torch.Generator().manual_seed(seed)
    images, targets = torch.rand(rows, 3, _SIDE, _SIDE, generator=generator), []
    for box in _random_boxes(generator, (rows,), 30, 64).round():
        x1, y1, x2, y2 = box.int().tolist()
        masks = torch.zeros(1, _SIDE, _SIDE, dtype=torch.uint8)
        masks[0, y1:y2, x1:x2] = 1
        targets.append({"boxes": box[None], "labels": torch.tensor([1]), "masks": masks})
    batch, padded = model.train().pad(list(images), targets)
    assert padded is not None
    return batch, padded


def _gradient(step: TrainStep) -> Tensor:
    return torch.cat([each.cpu().flatten() for key, each in step.optimizer.state.items() if key != "updates"])


def _require_close(name: str, found: Tensor, wanted: Tensor, tolerance: float) -> float:
    """Return the error as a share of the norm of `wanted`, and raise an InputError if that exceeds `tolerance`."""
    error = ((found.float() - wanted).norm() / wanted.norm()).item()
    if not error <= tolerance:
        raise InputError(f"{name}: off by {error:.1e} of the norm, where {tolerance:.0e} is allowed. {_REPORT_IT}")
    return error
