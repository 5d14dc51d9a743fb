"""A step on a batch that has only shapes, to trace, count or compile where there is no TPU. It never runs."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.utils import _pytree as pytree
from torchvision.ops import FeaturePyramidNetwork

from tpu_detection.config import Config
from tpu_detection.core.canvas import Size
from tpu_detection.core.padding import pad_images, pad_targets
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.data.augmentation.step_sizes import step_canvases
from tpu_detection.data.loading.mask_rasters import RASTER
from tpu_detection.inference.step import InferenceStep
from tpu_detection.models.build import COCO_KEYPOINTS, build_model, canvases_in_use
from tpu_detection.models.detector import Detector
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.runtime.offline.cpu_memory import Call, compiled_bytes
from tpu_detection.runtime.offline.isolation import in_tracing_process
from tpu_detection.runtime.offline.matmuls import Work, count_matmuls, without_values
from tpu_detection.runtime.offline.tracing import Traced, placeholder, trace
from tpu_detection.training.step import TrainStep

# The trainer derives these from the data. Without data they apply, unless the config sets them.
_ASSUMED_CLASSES, _ASSUMED_SLOTS = 91, 128
Batch = tuple[ImageBatch, Instances]


def step_canvas(config: Config, mode: str) -> Size:
    """Return the largest canvas that the step runs on."""
    if mode == "train" and (side := config.augment.large_scale_jitter):
        return side, side
    drawn = step_canvases(config) if mode == "train" else []
    return max(drawn or canvases_in_use(config), key=lambda size: size[0] * size[1])


def blank_batch(
    config: Config, mode: str, batch: int, canvas: Size, slots: int | None = None, keypoints: int | None = None
) -> Batch:
    """Return an empty batch with the shapes and types that the trainer's loader or the predictor produces."""
    image = torch.zeros(config.model.inputs.channels, *canvas, dtype=torch.uint8 if mode == "train" else torch.float32)
    target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}
    if config.model.task == "mask":
        target |= {"masks": torch.zeros(0, RASTER, RASTER), "mask_windows": torch.zeros(0, 4)}
    if config.model.task == "keypoint":
        target["keypoints"] = torch.zeros(0, keypoints or COCO_KEYPOINTS, 3)
    slots = slots or config.data.object_slots or _ASSUMED_SLOTS
    return pad_images([image] * batch, canvas), pad_targets([target] * batch, slots)


@dataclass(frozen=True)
class BlankStep:
    """Describes a step of `per_chip` images on each of the device's chips. Its methods belong in a tracing process."""

    config: Config
    device: Device
    per_chip: int
    keypoints: int | None = None
    passed_model: Detector | None = None

    def model(self) -> Detector:
        """Return the passed model, or else the config's with random weights."""
        config, model = self.config, self.passed_model
        if model is None:
            classes = config.model.num_classes or _ASSUMED_CLASSES
            model = build_model(config, classes, num_keypoints=self.keypoints, load_weights=False)
        model.head_slots = config.train.head_slots or None
        return model

    def training_work(self, canvases: list[Size], slots: int | None = None) -> list[Work]:
        """Count the matmuls of one chip's forward and backward pass, on each canvas. The optimiser has none."""
        model, device = self.model().train(), replace(self.device, torch=torch.device("cpu"), chips=1)
        weights = [each for each in model.parameters() if each.requires_grad]

        def passes(batch: Batch) -> object:
            with device.computing():
                losses = torch.stack(list(model(*batch).values()))
            return losses, torch.autograd.grad(losses.sum(), weights, allow_unused=True)

        def work(canvas: Size) -> Work:
            rows = blank_batch(self.config, "train", 1, canvas, slots, self.keypoints)
            with without_values():
                batch = pytree.tree_map_only(torch.Tensor, lambda row: row.repeat_interleave(self.per_chip, 0), rows)
                return count_matmuls(lambda: passes(batch))[0]

        return [work(canvas) for canvas in canvases]

    def training_memory(self, canvas: Size, slots: int, folder: Path) -> int:
        """Return the bytes that XLA's CPU compiler needs for one chip's training step. It writes in `folder`."""

        def prepare(xla: torch.device) -> Call:
            batch = self._placeholders("train", self.per_chip, canvas, slots)
            return self._training_call(self.model(), replace(self.device, torch=xla, chips=1), batch)

        return compiled_bytes(prepare, folder)

    def trace(self, mode: str) -> tuple[Traced, Size]:
        """Trace the step of all chips on its largest canvas, and return both. Nothing may run on XLA afterwards."""
        device, canvas = replace(self.device, torch=open_device("xla").torch), step_canvas(self.config, mode)
        model, batch = self.model(), self._placeholders(mode, self.per_chip * device.chips, canvas)
        stages: dict[torch.nn.Module, str] = {
            each: "fpn" for each in model.modules() if isinstance(each, FeaturePyramidNetwork)
        }
        with device.matmul_precision():
            if mode == "infer":
                inference = InferenceStep(model, device)
                traced = trace(lambda: inference.compute(batch[0]), [], stages, batch[0])
            else:
                traced = trace(*self._training_call(model, device, batch), stages, batch)
        return traced._replace(arguments=()), canvas

    def _placeholders(self, mode: str, images: int, canvas: Size, slots: int | None = None) -> Batch:
        rows = blank_batch(self.config, mode, 1, canvas, slots, self.keypoints)
        return pytree.tree_map_only(torch.Tensor, lambda row: placeholder((images, *row.shape[1:]), row.dtype), rows)

    def _training_call(self, model: Detector, device: Device, batch: Batch) -> Call:
        step = TrainStep(model, device, self.config.optimizer, self.config.train.micro_batches)
        controls = torch.zeros(2).to(device.torch)
        return lambda: step.compute(*batch, controls), step.state


def trace_step(config: Config, device: Device, mode: str, per_chip: int) -> tuple[Traced, Size]:
    """Trace one step for all of the device's chips in a new process, and return it with its canvas."""
    return in_tracing_process(BlankStep(config, device, per_chip).trace, mode)
