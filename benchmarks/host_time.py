"""The host's time for a ResNet-50 training step: tracing it anew, and replaying the traced program.

    python benchmarks/host_time.py xla
    scripts/on_cpu_plugin.sh .venv-torchtpu python benchmarks/host_time.py tpu

Tracing is timed at the standard size, where it runs nothing. Replay has to execute, so it is timed on small
images; its work on the host, binding the weights, is the same. Neither includes sending a full-sized batch.
"""

import statistics
import sys
import time
from pathlib import Path

import torch

import tpu_detection
from tpu_detection.backend.tracing import tensors_in
from tpu_detection.commands.compile import blank_batch
from tpu_detection.models.build import build_model
from tpu_detection.runtime.device import open_device
from tpu_detection.training.step import TrainStep

CONFIG = tpu_detection.load_config(Path(__file__).parents[1] / "configs/coco/maskrcnn_r50_fpn_v5e.yaml")
DEVICE = open_device(sys.argv[1], "bf16")


def new_step(config: tpu_detection.config.Config) -> TrainStep:
    model = build_model(config, 91, load_weights=False)
    return TrainStep(model, DEVICE, config.optimizer)


def tracing() -> float:
    images, targets = (each.to(DEVICE.torch) for each in blank_batch(CONFIG, "train", 8, (800, 1344)))
    step, controls = new_step(CONFIG), torch.zeros(2).to(DEVICE.torch)
    tracer, inputs, seconds = DEVICE.front_end.tracer(step.compute, DEVICE.torch), (images, targets, controls), []
    for _ in range(4):
        start = time.perf_counter()
        if DEVICE.torch.type == "xla":  # Its tracer would wait for the state that the last trace left pending.
            step.compute(*inputs)
        else:
            tracer.trace(inputs, [*tensors_in(inputs), *step.state])
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def replay() -> tuple[float, float]:
    """The seconds that a call takes, and those of them for which its thread computes."""
    config = CONFIG.updated(model={"options": {"box_batch_size_per_image": 8, "rpn_post_nms_top_n_train": 8}})
    step, batch = new_step(config), blank_batch(config, "train", 1, (64, 64))
    seconds, busy = [], []
    for _ in range(15):
        start, busy_before = time.perf_counter(), time.thread_time()
        step(*batch, 0.0)
        seconds.append(time.perf_counter() - start)
        busy.append(time.thread_time() - busy_before)
        DEVICE.wait()
    return statistics.median(seconds[1:]), statistics.median(busy[1:])


if __name__ == "__main__":
    print(f"tracing anew: {tracing() * 1000:.0f} ms a step", flush=True)
    seconds, busy = replay()
    print(f"replaying: {seconds * 1000:.0f} ms a step, of which the host computes for {busy * 1000:.0f} ms")
