"""Time a step of the Penn-Fudan recipe through TorchTPU beside torch_xla, both on XLA's CPU backend.

    .venv/bin/python benchmarks/front_ends.py --data PennFudanPed

The two need different versions of torch, so each runs in a process of its own environment: .venv, and the
.venv-torchtpu that scripts/test_torchtpu.sh makes. They take turns, so that a busy machine slows both.
"""

import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

from harness import command_line
from step_time import batches, our_step, planned

from tpu_detection.machine.allocator import keep_freed_memory
from tpu_detection.runtime.device import open_device

ROOT = Path(__file__).parents[1]
WARM_UP_STEPS = 4


def take_steps(name: str, precision: str, data: str, config_name: str) -> None:
    """Take one step for each line of input, and print its seconds."""
    keep_freed_memory()
    device = open_device(name, precision)
    config, read, model = planned(config_name, data, name)
    step, loaded = our_step(model, config, device), batches(config, read, 10**6)
    first = next(loaded)
    alike = (each for each in loaded if each[0].pixels.shape == first[0].pixels.shape)  # They need one compile.
    for _, batch in zip(sys.stdin, alike, strict=False):
        print("seconds", step(*batch), flush=True)


def main(
    *,
    data: str,
    precision: Literal["bf16", "fp32"] = "bf16",
    steps: int = 20,
    config: str = "pennfudan_r18",
    side: str = "",
) -> None:
    """`side` is set only in the two child processes, and names their device."""
    if side:
        return take_steps(side, precision, data, config)

    commands: dict[str, list[str | Path]] = {
        "torch_xla": [ROOT / ".venv/bin/python", *sys.argv, "--side", "xla"],
        "TorchTPU": [ROOT / "scripts/on_cpu_plugin.sh", ROOT / ".venv-torchtpu", "python", *sys.argv, "--side", "tpu"],
    }
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    sides: dict[str, Any] = {name: subprocess.Popen(command, **pipes) for name, command in commands.items()}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(WARM_UP_STEPS + steps):
        for name, process in sides.items():
            print(file=process.stdin)
            seconds[name].append(float(next(line for line in process.stdout if line.startswith("seconds")).split()[1]))
    medians = {name: statistics.median(each[WARM_UP_STEPS:]) for name, each in seconds.items()}
    for name, process in sides.items():
        process.communicate()
        print(f"{name}: {medians[name]:.3f} s a step, after a first of {seconds[name][0]:.0f} s")
    print(f"ratio: {medians['TorchTPU'] / medians['torch_xla']:.2f}")


if __name__ == "__main__":
    command_line(main)
