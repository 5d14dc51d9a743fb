"""Measure the host's time for a ResNet-50 training step: tracing it anew, and replaying the traced program.

    python benchmarks/host_time.py xla
    scripts/on_cpu_plugin.sh .venv-torchtpu python benchmarks/host_time.py tpu

Tracing is timed at the standard size, where it runs nothing. Replay has to execute, so it is timed on small
images; its work on the host, binding the weights, is the same. Neither includes sending a full-sized batch.
"""

import statistics
import time
from typing import Literal

import torch
from harness import command_line, timed

import tpu_detection
from tpu_detection.backend.tracing import tensors_in
from tpu_detection.config import Config
from tpu_detection.models.build import build_model
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.training.blank_step import blank_batch, step_canvas
from tpu_detection.training.step import TrainStep


def new_step(config: Config, device: Device) -> TrainStep:
    return TrainStep(build_model(config, 91, load_weights=False), device, config.optimizer)


def tracing(config: Config, device: Device) -> float:
    images, targets = blank_batch(config, "train", 8, step_canvas(config, "train"))
    images, targets = images.to(device.torch), targets.to(device.torch)
    step, controls = new_step(config, device), torch.zeros(2).to(device.torch)
    tracer, inputs, seconds = device.front_end.tracer(step.compute, device.torch), (images, targets, controls), []
    assert tracer is not None
    for _ in range(4):
        if device.torch.type == "xla":  # Its tracer would wait for the state that the last trace left pending.
            seconds.append(timed(step.compute, *inputs))
        else:
            seconds.append(timed(tracer.trace, inputs, [*tensors_in(inputs), *step.state]))
    return statistics.median(seconds[1:])


def replay(config: Config, device: Device) -> tuple[float, float]:
    """Return the seconds that a call takes, and for how many of them its thread computes."""
    config = config.updated(model={"options": {"box_batch_size_per_image": 8, "rpn_post_nms_top_n_train": 8}})
    step, batch = new_step(config, device), blank_batch(config, "train", 1, (64, 64))
    seconds, busy = [], []
    for _ in range(15):
        busy_before = time.thread_time()
        seconds.append(timed(step, *batch, 0.0))
        busy.append(time.thread_time() - busy_before)
        device.wait()
    return statistics.median(seconds[1:]), statistics.median(busy[1:])


def main(device: Literal["xla", "tpu"], *, config: str = "maskrcnn_r50_fpn_v5e") -> None:
    """The config must be an R-CNN's."""
    settings, opened = tpu_detection.load_config(config), open_device(device, "bf16")
    print(f"tracing anew: {tracing(settings, opened) * 1000:.0f} ms a step", flush=True)
    seconds, busy = replay(settings, opened)
    print(f"replaying: {seconds * 1000:.0f} ms a step, of which the host computes for {busy * 1000:.0f} ms")


if __name__ == "__main__":
    command_line(main)
