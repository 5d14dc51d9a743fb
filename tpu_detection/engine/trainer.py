"""Train a detector, score it, and leave a run folder."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tpu_detection.config import Config, load_config
from tpu_detection.data.options import ReadOptions
from tpu_detection.engine import autoconfig, run_folder, training_data
from tpu_detection.engine.run import Run
from tpu_detection.engine.run_folder import RunFolder
from tpu_detection.errors import InputError
from tpu_detection.runtime.device import open_device


def train(
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    config: Config | str | os.PathLike[str] | None = None,
    val_data: Any = None,
    classes: Sequence[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    options: ReadOptions | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train on `data`, write a run to the folder `out`, and return what its metrics.json holds.

    data: a path, or a torch Dataset of (image, target). A Dataset may come with `val_data`, another one,
        and with `classes`, the names of labels 1, 2 and so on.
    config: without one, the settings are chosen from the data.
    precision, max_steps, seed, options: these override the config.
    """
    from_files = isinstance(data, str | os.PathLike)
    if from_files and (val_data is not None or classes is not None):
        raise InputError(f"val_data and classes go with a torch Dataset. {data} has its own: leave them out.")
    training_data.check_class_names(classes)
    if config is not None and not isinstance(config, Config):
        config = load_config(config)
    name = Path(data).resolve().stem if from_files else type(data).__name__
    folder = RunFolder(run_folder.unused_folder(name) if out is None else Path(out).expanduser(), overwrite)
    opened = open_device(device, precision or (config.train.precision if config else None))

    with tempfile.TemporaryDirectory(prefix="tpu-detection-") as scratch:
        if from_files:
            splits = training_data.from_files(data, config, options)
        else:
            splits = training_data.from_datasets(data, val_data, config, classes, Path(scratch))
        flags = {"precision": precision, "max_steps": max_steps, "seed": seed}
        config = (config or autoconfig.choose_config(splits, opened.name)).updated(
            train={key: value for key, value in flags.items() if value is not None},
            data=training_data.stored_options(options),
        )
        try:
            return Run(config, splits, opened, folder).train()
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise InputError(
                f"A batch of {config.train.batch_size} does not fit in the device's memory. Lower "
                f"train.batch_size or the image size, or use bf16. ({str(error).splitlines()[0]})"
            ) from error
