"""`tpu-detection doctor`: check the set-up, and print a report to paste into a bug report.

Each line is printed at once, so a crash inside libtpu still leaves the lines before it.
"""

import json
import os
import platform
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import Any

from tpu_detection.errors import InputError
from tpu_detection.machine import environment
from tpu_detection.machine.pci import count_tpu_chips


def run(device: str | None, *, benchmark: bool = False, as_json: bool = False) -> int:
    """Returns the exit code: 1 if anything failed."""
    report = _Report()
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        passed = _examine(report, device, benchmark)
        print("\nAll checks passed." if passed else "\nA check failed. Cure it, and run this again.")
    if as_json:
        print(json.dumps({"version": 1, "passed": passed, "lines": report.lines, "benchmark": report.timing}))
    elif report.timing:
        print(json.dumps(report.timing))
    return 0 if passed else 1


class _Report:
    def __init__(self) -> None:
        self.lines: list[tuple[str, str]] = []
        self.timing: dict[str, Any] | None = None

    def add(self, name: str, text: str) -> None:
        self.lines.append((name, text))
        print(f"{name:<14}{text}", flush=True)

    def check(self, name: str, function: Callable[[], str]) -> bool:
        try:
            self.add(name, f"ok: {function()}")
            return True
        except InputError as error:
            self.add(name, f"FAILED: {error}")
        except Exception:  # The traceback is what a bug report needs.
            self.add(name, f"FAILED:\n{traceback.format_exc()}")
        return False


def _examine(report: _Report, device: str | None, benchmark: bool) -> bool:
    chips = count_tpu_chips()
    report.add("Python", f"{platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores")
    for package in environment.PACKAGES:
        report.add(package, environment.version_of(package) or "not installed")
    report.add("TPU chips", f"{chips} on this host")
    variables = [f"{name}={os.environ[name]}" for name in environment.VARIABLES if name in os.environ]
    report.add("Variables", " ".join(variables) or "none set")
    print()

    device = device or ("tpu" if chips else "xla" if environment.version_of("torch_xla") else None)
    faults = [*environment.version_faults(chips > 0), *environment.variable_faults(device == "tpu")]
    for fault in faults:
        report.add("Set-up", f"FAILED: {fault}")
    if not faults:
        report.add("Set-up", "ok: no known fault")
    return not faults and _try_device(report, device, benchmark)


def _try_device(report: _Report, name: str | None, benchmark: bool) -> bool:
    try:
        from tpu_detection.commands import benchmark as timing
        from tpu_detection.commands.doctor_checks import Trials
    except Exception as error:  # A broken torch or torchvision raises all kinds.
        report.add("Imports", f"FAILED: {error!r}. Install torch and torchvision again, in one pip command.")
        return False

    trials = Trials()
    if not report.check("Device", partial(trials.open, name)):
        return False

    def time_steps() -> str:
        if trials.device.name == "tpu":
            print("Compiling the standard step, which takes a few minutes.", flush=True)
        report.timing = timing.benchmark(trials.device)
        return timing.describe(report.timing)

    checks = {
        "Ops": trials.compare_ops,
        "Grids": trials.compare_grids,
        "Kernels": trials.compare_kernels,
        "Model": trials.compare_model,
        "bf16": trials.compare_bf16,
        "Replay": trials.compare_replay,
    }
    outcomes = [report.check(*each) for each in (checks | ({"Benchmark": time_steps} if benchmark else {})).items()]
    return all(outcomes)
