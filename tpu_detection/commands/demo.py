"""Train a small Mask R-CNN from scratch on generated shapes, with nothing to download."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from tpu_detection.backend import has_tpu
from tpu_detection.commands.score_table import describe
from tpu_detection.config import load_config, parse_config
from tpu_detection.core.canvas import round_up
from tpu_detection.data.dataset import read_dataset
from tpu_detection.data.pixels.images import load_image
from tpu_detection.data.splitting.saved_split import history_in
from tpu_detection.data.synthetic import CLASSES, write_shapes
from tpu_detection.errors import InputError
from tpu_detection.evaluation.drawing import draw
from tpu_detection.evaluation.results import read_results
from tpu_detection.runs import run_folder
from tpu_detection.runtime.device import open_device
from tpu_detection.storage.atomic_file import output_file
from tpu_detection.storage.location import Location
from tpu_detection.training.api import train

logger = logging.getLogger(__name__)

_IMAGES, _SIDE, _EPOCHS, _PICTURES = 240, 128, 5, 8
CONFIG = parse_config(
    {
        "model": {
            "name": "maskrcnn",
            "backbone": "resnet18",
            "channels": 48,
            "num_classes": len(CLASSES) + 1,
            "options": {
                "min_size": _SIDE,
                "max_size": _SIDE,
                "rpn_pre_nms_top_n_train": 100,
                "rpn_post_nms_top_n_train": 64,
                "rpn_pre_nms_top_n_test": 100,
                "rpn_post_nms_top_n_test": 32,
                "rpn_batch_size_per_image": 64,
                "box_batch_size_per_image": 32,
                "box_detections_per_img": 10,
            },
        },
        "augment": {"vertical_flip": 0.5},
        "train": {"batch_size": 4, "epochs": _EPOCHS},
        "optimizer": {"lr": 0.02, "clip_norm": 10},
        "schedule": {"warmup_steps": 20},
    },
    "The demo's settings",
)


def run(out: Path, *, device: str | None, precision: str | None, max_steps: int | None) -> int:
    shapes, saved_config = out / "shapes", out / run_folder.CONFIG
    earlier = load_config(saved_config) if shapes.is_dir() and saved_config.exists() else None
    is_rerun = earlier is not None and earlier.model == CONFIG.model
    has_our_shapes = (shapes / "shapes_0001.png").exists()  # A demo leaves them even if it is stopped before it trains.
    if not is_rerun and out.is_dir() and any(path != shapes or not has_our_shapes for path in out.iterdir()):
        raise InputError(f"{out} holds files that are not from a demo. Choose another --out.")
    device = device or ("tpu" if has_tpu() else "xla")
    # More chips take larger batches, and the same number of steps.
    batch_size = round_up(CONFIG.train.batch_size, open_device(device, precision, every_chip_for="train").chips)
    epochs = _EPOCHS * batch_size // CONFIG.train.batch_size
    length = {"batch_size": batch_size, "epochs": epochs, "eval_every": epochs // _EPOCHS, "max_steps": max_steps}
    config = CONFIG.updated(train=length | {"precision": precision})
    was_stopped = earlier is not None and earlier.train == config.train and not (out / run_folder.METRICS).exists()
    if overwrite := is_rerun and not was_stopped:
        logger.info("Replacing the earlier demo in %s.", out)
    _add_missing_shapes(shapes)
    metrics = train(shapes, out, config=config, device=device, overwrite=overwrite)
    _draw_pictures(out, shapes)
    print(describe(metrics))
    return 0


def _add_missing_shapes(shapes: Path) -> None:
    """Write the demo's images. Existing ones are left alone, since another demo may be reading them."""
    shapes.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tpu-detection-") as scratch:
        write_shapes(Path(scratch), _IMAGES, size=(_SIDE, _SIDE))
        for path in sorted(Path(scratch).iterdir(), key=lambda path: (path.suffix == ".json", path)):
            if not (shapes / path.name).exists():
                with output_file(shapes / path.name) as draft:
                    draft.write_bytes(path.read_bytes())


def _draw_pictures(out: Path, shapes: Path) -> None:
    whole, history = read_dataset(shapes).splits["all"], history_in(Location.of(out))
    split = replace(whole, records=tuple(record for record in whole.records if history.side(record) == "held out"))
    detections = read_results(out / run_folder.RESULTS, split)
    folder = out / "pictures"
    folder.mkdir(exist_ok=True)
    for record in split.records[:_PICTURES]:
        confident = [each for each in detections[record.image_id] if each.score >= 0.5]
        draw(load_image(record.path), confident, split.classes).save(folder / record.path.name)
    logger.info("Pictures of the predictions are in %s.", folder)
