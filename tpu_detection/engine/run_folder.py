"""The folder that a run writes to."""

import itertools
import json
import re
import shutil
from pathlib import Path
from typing import Any

from tpu_detection.config import Config
from tpu_detection.engine.checkpoint import list_checkpoints
from tpu_detection.engine.held_out import SPLIT_FILE, SavedSplit
from tpu_detection.errors import InputError
from tpu_detection.evaluation.files import replacing

CONFIG, LOG, METRICS, RESULTS, REPORT = (
    "config.yaml",
    "log.jsonl",
    "metrics.json",
    "results.json",
    "report.html",
)


def unused_folder(name: str) -> Path:
    """runs/NAME, or runs/NAME-2 and so on."""
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


class RunFolder:
    """Nothing is touched before `start`, so a run that fails its checks leaves the folder as it was."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        if re.match(r"\w{2,}:/", path.as_posix()):
            raise InputError(f"--out {path} is a URL. Give a local folder, or mount the bucket.")
        if path.exists() and not path.is_dir():
            raise InputError(f"--out {path} is a file. Give a folder.")
        self.path, self._overwrite = path, overwrite
        self.history: list[dict[str, Any]] = []
        self._earlier_outputs()

    def start(self, config: Config, split: SavedSplit) -> None:
        for path in self._earlier_outputs():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        self.write(CONFIG, config.to_yaml())
        self.write(SPLIT_FILE, split.to_json())

    def write(self, name: str, text: str) -> None:
        with replacing(self.path / name) as file:
            file.write(text)

    def log(self, row: dict[str, Any]) -> None:
        self.history.append(row)
        with (self.path / LOG).open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def _earlier_outputs(self) -> list[Path]:
        files = [self.path / name for name in (CONFIG, SPLIT_FILE, LOG, METRICS, RESULTS, REPORT)]
        found = [path for path in files if path.exists()] + list_checkpoints(self.path)
        if found and not self._overwrite:
            raise InputError(
                f"{self.path} already holds a run ({found[0].name}). Choose another --out, or replace "
                "the run with --overwrite."
            )
        return found
