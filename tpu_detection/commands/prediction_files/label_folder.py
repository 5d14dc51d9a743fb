"""Put labels into `--out` so that the same command can resume after a stop at any moment.

They are written in a hidden folder, and then moved. Until the command has ended, their digests stay beside them and
tell labels that nobody has touched from corrected ones.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tpu_detection.data.reading.predicted import COPIES, LABEL_NAMES
from tpu_detection.errors import InputError
from tpu_detection.storage.atomic_file import replacing

_DRAFT, _DIGESTS = ".labels.partial", ".labels.unfinished"


def check_no_labels(out: Path) -> None:
    """Refuse to replace labels, which may have been corrected. Only unchanged ones of a stopped command may go."""
    if not (found := [name for name in LABEL_NAMES if (out / name).exists()]):
        return
    with suppress(OSError, ValueError):
        written = json.loads((out / _DIGESTS).read_bytes())
        if all(written.get(name) == _digest(out / name) for name in found):
            return
    raise InputError(f"{out / found[0]} exists, and labels are never replaced. Choose another --out, or remove it.")


@contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """Yield a folder for the labels and image copies. They move to `out` if the block ends without an error."""
    draft = out / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        (draft / COPIES).mkdir(parents=True)
        yield draft
        check_no_labels(out)
        for name in LABEL_NAMES:
            with suppress(FileNotFoundError):
                (out / name).rename(draft / f"earlier-{name}")
        names = [name for name in LABEL_NAMES if (draft / name).exists()]
        with replacing(out / _DIGESTS) as file:
            json.dump({name: _digest(draft / name) for name in names}, file)
        (out / COPIES).mkdir(exist_ok=True)
        for name in (*(f"{COPIES}/{copy.name}" for copy in (draft / COPIES).iterdir()), *names):
            shutil.move(draft / name, out / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def hand_over(out: Path) -> None:
    """Mark the labels as the user's, so that no later command replaces them."""
    (out / _DIGESTS).unlink(missing_ok=True)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(each for each in (path, *path.rglob("*")) if each.is_file()):
        digest.update(repr((file.relative_to(path).as_posix(), file.read_bytes())).encode())
    return digest.hexdigest()
