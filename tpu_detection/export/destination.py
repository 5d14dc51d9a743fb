"""The folder of an export, which appears whole or not at all."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from tpu_detection.errors import InputError
from tpu_detection.export.manifest import MANIFEST


def check_destination(out: Path, overwrite: bool) -> None:
    earlier = _workshop(out) / "old"
    if earlier.is_dir() and not out.exists():  # A kill came between the two renames.
        os.replace(earlier, out)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        if not (out / MANIFEST).is_file():
            raise InputError(f"{out} exists and is not an export. Give --out a new folder.")
        if not overwrite:
            raise InputError(f"{out} already holds an export. Choose another --out, or replace it with --overwrite.")


@contextmanager
def appearing_whole(out: Path) -> Iterator[Path]:
    """A folder that takes the place of `out` once the block has ended without an error."""
    workshop = _workshop(out)
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, earlier or signal.SIG_DFL)
            stack.enter_context(filelock.FileLock(workshop / "lock", timeout=0))
            stack.callback(shutil.rmtree, workshop, ignore_errors=True)
            for name in ("new", "old"):
                shutil.rmtree(workshop / name, ignore_errors=True)
            (workshop / "new").mkdir()
            yield workshop / "new"
            if out.exists():
                os.replace(out, workshop / "old")
            os.replace(workshop / "new", out)
    except filelock.Timeout:
        raise InputError(f"Another process is exporting to {out}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error.strerror or error}. Nothing was kept. Free space, or choose another --out."
        ) from error


def _workshop(out: Path) -> Path:
    """Not hidden, since `kill -9` leaves it until the next export to `out`."""
    return out.with_name(f"{out.name}.unfinished-export")
