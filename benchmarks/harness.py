"""What the benchmarks share: their command line, clocks and memory readings."""

import argparse
import inspect
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal, get_args, get_origin


def command_line(main: Callable[..., int | None]) -> None:
    """Call `main` with the program's arguments, and exit with its result. Keyword-only parameters are the options."""
    parser = argparse.ArgumentParser(description=sys.modules[main.__module__].__doc__, epilog=main.__doc__)
    for name, parameter in inspect.signature(main).parameters.items():
        kind, required = parameter.annotation, parameter.default is parameter.empty
        settings: dict[str, Any] = {"default": parameter.default}
        if type(None) in get_args(kind):
            kind = get_args(kind)[0]
        elif get_origin(kind) is tuple:
            kind, settings["nargs"] = get_args(kind)[0], "+" if required else "*"
        if kind is bool:
            settings["action"] = "store_true"
        else:
            settings |= {"choices": get_args(kind)} if get_origin(kind) is Literal else {"type": kind}
        if parameter.kind is parameter.KEYWORD_ONLY:
            name, settings["required"] = f"--{name.replace('_', '-')}", required
        parser.add_argument(name, **settings)
    sys.exit(main(**vars(parser.parse_args())))


def timed(work: Callable[..., object], *arguments: Any) -> float:
    """Return the seconds that a call takes."""
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def in_own_process(function: Callable[..., Any], *arguments: Any, method: str = "spawn") -> Any:
    with ProcessPoolExecutor(1, get_context(method)) as process:
        return process.submit(function, *arguments).result()


def peak_mib(pid: str = "self") -> float:
    """Return the most memory that a process has held, as Linux counts it."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024
