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
    """Run the checks, print the report, and return the exit code, which is 1 if a check failed."""
    report = _Report()
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        passed = _examine(report, device, benchmark)
        print("\nAll checks passed." if passed else "\nA check failed. Fix it, and run this again.")
    if as_json:
        print(json.dumps({"version": 1, "passed": passed, "lines": report.lines, "benchmark": report.timing}))
    elif report.timing:
        print(json.dumps(report.timing))
    return 0 if passed else 1


class _Report:
    def __init__(self, *, quiet: bool = False) -> None:
        self.lines: list[tuple[str, str]] = []
        self.timing: dict[str, Any] | None = None
        self._quiet = quiet

    @property
    def failures(self) -> list[tuple[str, str]]:
        return [(name, text) for name, text in self.lines if text.startswith("FAILED")]

    def add(self, name: str, text: str) -> None:
        self.lines.append((name, text))
        if not self._quiet:
            print(f"{name:<14}{text}", flush=True)

    def check(self, name: str, function: Callable[[], str]) -> bool:
        try:
            self.add(name, f"ok: {function()}")
            return True
        except Exception as error:
            return self.fail(name, error)

    def fail(self, name: str, error: Exception) -> bool:
        """Record a failed check. An unexpected error gets its traceback, which a bug report needs."""
        details = f" {error}" if isinstance(error, InputError) else "\n" + "".join(traceback.format_exception(error))
        self.add(name, f"FAILED:{details}")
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

    on_torch_xla = environment.version_of("torch_xla") is not None
    device = device or ("tpu" if chips else "xla" if on_torch_xla else None)
    faults = [*environment.version_faults(chips > 0), *environment.variable_faults(device == "tpu" and on_torch_xla)]
    for fault in faults:
        report.add("Set-up", f"FAILED: {fault}")
    if not faults:
        report.add("Set-up", "ok: no known fault")
    return not faults and _try_device(report, device, benchmark)


def _try_device(report: _Report, name: str | None, benchmark: bool) -> bool:
    try:
        from tpu_detection.commands import doctor_checks  # noqa: F401
        from tpu_detection.runtime.device import open_device
        from tpu_detection.runtime.processes import Processes
    except Exception as error:  # A broken torch or torchvision can raise any kind of error.
        report.add("Imports", f"FAILED: {error!r}. Install torch and torchvision again, in one pip command.")
        return False

    try:
        device = open_device(name, every_chip_for="train")
        if device.is_delegated:
            reports = Processes.shared(device.name, device.chips).call(partial(_try_chip, name, benchmark))
        else:
            reports = [_try_chip(name, benchmark)]
    except Exception as error:
        return report.fail("Device", error)
    report.lines, report.timing = [*report.lines, *reports[0].lines], reports[0].timing
    for index, other in enumerate(reports[1:], 1):
        for check, text in other.failures:
            report.add(check, f"{text} (on chip {index})")
    return not any(each.failures for each in reports)


def _try_chip(name: str | None, benchmark: bool) -> _Report:
    """Run the checks on the device. If each chip has its own process, all run this and only the first prints."""
    from tpu_detection.commands import benchmark as timing
    from tpu_detection.commands.doctor_checks import DeviceChecks
    from tpu_detection.runtime.memory import peak_host_memory

    on_device, report = DeviceChecks(), _Report(quiet=os.environ.get("LOCAL_RANK", "0") != "0")
    if not report.check("Device", partial(on_device.open, name)):
        return report

    def time_steps() -> str:
        if on_device.device.is_tpu and on_device.device.hosts.is_first:
            print("Compiling the standard step, which takes a few minutes.", flush=True)
        report.timing = timing.benchmark(on_device.device)
        return timing.describe(report.timing)

    checks = {
        "Ops": on_device.compare_ops,
        "Grids": on_device.compare_grids,
        "Kernels": on_device.compare_kernels,
        "Model": on_device.compare_model,
        "bf16": on_device.compare_bf16,
        "Replay": on_device.compare_replay,
    }
    for title, check in (checks | ({"Benchmark": time_steps} if benchmark else {})).items():
        report.check(title, check)
    report.add("Host memory", f"{peak_host_memory() / 2**30:.1f} GiB at the peak, in this process")
    return report
