"""Time a step of the Penn-Fudan recipe through TorchTPU beside torch_xla, both on XLA's CPU backend.

    .venv/bin/python benchmarks/front_ends.py --data PennFudanPed

The two need different versions of torch, so each runs in a process of its own environment: .venv, and the
.venv-torchtpu that scripts/test_torchtpu.sh makes. They take turns, so that a busy machine slows both.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
WARM_UP_STEPS = 4


def take_steps(name: str, precision: str, data: str, config_name: str) -> None:
    """Take one step for each line of input, and print its seconds."""
    from step_time import LR, example

    import tpu_detection
    from tpu_detection.data.dataset import read_dataset
    from tpu_detection.machine.allocator import keep_freed_memory
    from tpu_detection.models.build import build_model
    from tpu_detection.runtime.device import open_device
    from tpu_detection.training.step import TrainStep

    keep_freed_memory()
    device, config = open_device(name, precision), tpu_detection.load_config(config_name)
    device.seed(0)
    model = build_model(config, num_classes=2)
    model.object_slots = 8
    step = TrainStep(model, device, config.optimizer)
    records = [each for each in read_dataset(data).splits["all"].records if each.width > each.height]
    for index, _ in enumerate(sys.stdin):
        examples = (example(records[(2 * index + offset) % len(records)]) for offset in (0, 1))
        images, targets = model.pad(*zip(*examples, strict=True))
        assert targets is not None
        start = time.perf_counter()
        step(images, targets, LR).losses.cpu()
        print("seconds", time.perf_counter() - start, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the Penn-Fudan folder")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--config", default="pennfudan_r18")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        return take_steps(arguments.side, arguments.precision, arguments.data, arguments.config)

    commands: dict[str, list[str | Path]] = {
        "torch_xla": [ROOT / ".venv/bin/python", *sys.argv, "--side", "xla"],
        "TorchTPU": [ROOT / "scripts/on_cpu_plugin.sh", ROOT / ".venv-torchtpu", "python", *sys.argv, "--side", "tpu"],
    }
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    sides: dict[str, Any] = {name: subprocess.Popen(command, **pipes) for name, command in commands.items()}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(WARM_UP_STEPS + arguments.steps):
        for name, side in sides.items():
            print(file=side.stdin)
            seconds[name].append(float(next(line for line in side.stdout if line.startswith("seconds")).split()[1]))
    medians = {name: statistics.median(each[WARM_UP_STEPS:]) for name, each in seconds.items()}
    for name, side in sides.items():
        side.communicate()
        print(f"{name}: {medians[name]:.3f} s a step, after a first of {seconds[name][0]:.0f} s")
    print(f"ratio: {medians['TorchTPU'] / medians['torch_xla']:.2f}")


if __name__ == "__main__":
    main()
