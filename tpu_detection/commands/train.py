"""`tpu-detection train`: train a detector, and print its scores."""

from typing import Any

from tpu_detection.commands.score_table import describe
from tpu_detection.config.files import read_value
from tpu_detection.errors import InputError
from tpu_detection.training import api


def run(*, settings: dict[str, str], pixel_range: list[float] | None, tpu: str | None, **arguments: Any) -> int:
    """Call `train` with the flags, which have its arguments' names. `settings` holds the pairs of --set."""
    overrides = {key: read_value(key, text) for key, text in settings.items()}
    if pixel_range and overrides.setdefault("data.pixel_range", pixel_range) != pixel_range:
        raise InputError("--pixel-range and --set data.pixel_range differ. Remove one.")
    if tpu:
        overrides["tpu"] = tpu
    metrics = api.train(overrides=overrides, **arguments)
    if arguments["dry_run"]:
        print(metrics["plan"])
    elif metrics["finished"]:
        print(describe(metrics))
    return 0
