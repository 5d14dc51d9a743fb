"""Run inference as one compiled program for each canvas."""

import math
import uuid
from functools import partial
from typing import Any

import torch

from tpu_detection.backend import host_state, is_static
from tpu_detection.core.structures import ImageBatch, Instances
from tpu_detection.errors import InputError
from tpu_detection.inference.chunked_heads import ChunkedHeads, can_chunk
from tpu_detection.models.common.detections import checked_detections, detect_objects
from tpu_detection.models.detector import Detector
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.runtime.memory import explaining_lack_of_memory
from tpu_detection.runtime.processes import Processes
from tpu_detection.runtime.program import Program, move_model


class InferenceStep:
    """This runs a model on padded batches. It drops detections of label 0 unless `with_label_zero` is set.

    chunked: whether a compiling device runs an R-CNN's mask and keypoint heads only on the slots that hold detections.
    That pays at a high score threshold, and takes a second program for each canvas.
    """

    def __init__(self, model: Detector, device: Device, with_label_zero: bool = False, chunked: bool = False) -> None:
        self.model = move_model(model, device.torch)
        self._device, self._detect = device, checked_detections if with_label_zero else detect_objects
        self._program = Program(self.compute, [*model.parameters(), *model.buffers()], device.torch, model)
        self._chunked = None
        if chunked and is_static(device.torch) and can_chunk(model):
            self._chunked = ChunkedHeads(model, device)

    def __call__(self, images: ImageBatch) -> Instances:
        """Return padded detections for this host's images, on the host."""
        advice = (
            f"Inference on {list(images.pixels.shape)} does not fit in the device's memory. Use bf16, smaller images "
            "or fewer proposals and detections."
        )
        with torch.inference_mode(False), self._device.matmul_precision(), explaining_lack_of_memory(advice):
            if self._chunked and can_chunk(self.model):  # The user may have changed the model since.
                found = self._chunked(images)
            else:
                found = self._device.download(self._program(self._device.upload(images)))
        assert found.labels is not None
        labels, outputs = found.labels[found.valid], self.model.outputs
        least, limit = 0 if outputs.predicts_label_zero else 1, outputs.num_classes or math.inf
        if len(wrong := labels[(labels < least) | (labels >= limit)]):
            raise InputError(
                f"{type(self.model).__name__}.detect gave the label {int(wrong[0])}. Labels run from {least} to "
                "outputs.num_classes - 1: mark other slots as not valid."
            )
        return found

    def compute(self, images: ImageBatch) -> Instances:
        self.model.eval()
        with torch.no_grad(), self._device.computing():
            return self._detect(self.model, images)


class DelegatedInferenceStep:
    """This runs an `InferenceStep` in a process for each chip. Each gets an equal part of the batch."""

    def __init__(self, model: Detector, device: Device, with_label_zero: bool = False, chunked: bool = False) -> None:
        self._options = with_label_zero, chunked
        self._model, self._device, self._key = model.cpu().eval(), device, uuid.uuid4().hex
        self._sent: Any = None

    def __call__(self, images: ImageBatch) -> Instances:
        name, chips, model = self._device.name, self._device.chips, self._model
        model.check_changes()  # The processes do not inherit a patch on a library.
        processes = Processes.shared(name, chips)
        # The user may have changed the model since the last call, and a failure may have replaced the processes.
        state = processes, host_state.attributes(model), [each._version for each in model.state_dict().values()]
        if state != self._sent:
            processes.call(partial(_build_step, self._key, model, name, self._device.precision, *self._options))
            self._sent = state
        rows = zip(images.pixels.chunk(chips), images.sizes.chunk(chips), strict=True)
        parts = [ImageBatch(pixels.clone(), sizes.clone()) for pixels, sizes in rows]  # A view is pickled whole.
        found = processes.call(partial(_run_step, self._key), parts)
        return Instances._make(None if field[0] is None else torch.cat(field) for field in zip(*found, strict=True))


_delegated_steps: dict[str, InferenceStep] = {}


def _build_step(key: str, model: Detector, device: str, precision: str, *options: bool) -> None:
    _delegated_steps[key] = InferenceStep(model, open_device(device, precision), *options)


def _run_step(key: str, images: ImageBatch) -> Instances:
    return _delegated_steps[key](images)
