"""`tpu-detection doctor`: check the set-up, and print a report to paste into a bug report.

Each line is printed at once, so a crash inside libtpu still leaves the lines before it.
"""

import os
import platform
import traceback
from collections.abc import Callable
from functools import partial

from tpu_detection.errors import InputError
from tpu_detection.runtime import environment
from tpu_detection.runtime.pci import count_tpu_chips


def run(device: str | None) -> int:
    """Returns the exit code: 1 if anything failed."""
    chips = count_tpu_chips()
    _line("Python", f"{platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores")
    for package in environment.PACKAGES:
        _line(package, environment.version_of(package) or "not installed")
    _line("TPU chips", f"{chips} on this host")
    variables = [f"{name}={os.environ[name]}" for name in environment.VARIABLES if name in os.environ]
    _line("Variables", " ".join(variables) or "none set")
    print()

    device = device or ("tpu" if chips else "xla" if environment.version_of("torch_xla") else None)
    faults = [*environment.version_faults(chips > 0), *environment.variable_faults(device == "tpu")]
    for fault in faults:
        _line("Set-up", f"FAILED: {fault}")
    if not faults:
        _line("Set-up", "ok: no known fault")
    passed = not faults and _try_device(device)
    print("\nAll checks passed." if passed else "\nA check failed. Cure it, and run this again.")
    return 0 if passed else 1


def _try_device(name: str | None) -> bool:
    try:
        from tpu_detection.engine.trials import Trials
    except Exception as error:  # A broken torch or torchvision raises all kinds.
        _line("Imports", f"FAILED: {error!r}. Install torch and torchvision again, in one pip command.")
        return False

    trials = Trials()
    checks = {"Ops": trials.compare_ops, "Model": trials.compare_model, "Steps": trials.time_steps}
    if not _check("Device", partial(trials.open, name)):
        return False
    outcomes = [_check(*each) for each in checks.items()]
    return all(outcomes)


def _check(name: str, function: Callable[[], str]) -> bool:
    try:
        _line(name, f"ok: {function()}")
        return True
    except InputError as error:
        _line(name, f"FAILED: {error}")
    except Exception:  # The traceback is what a bug report needs.
        _line(name, f"FAILED:\n{traceback.format_exc()}")
    return False


def _line(name: str, text: str) -> None:
    print(f"{name:<14}{text}", flush=True)
