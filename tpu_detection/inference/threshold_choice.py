"""Work out which score thresholds `score_threshold` names, and read and write a file of them."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpu_detection.core.class_names import match_names
from tpu_detection.core.thresholds import Thresholds
from tpu_detection.data.reading.problems import show
from tpu_detection.errors import InputError
from tpu_detection.storage.atomic_file import replacing
from tpu_detection.storage.location import Location

if TYPE_CHECKING:
    from tpu_detection.inference.ready_detector import ReadyDetector

logger = logging.getLogger(__name__)

ScoreThreshold = float | str | os.PathLike[str] | Thresholds | Mapping[str, Any]
"""A number, "auto" for the model's stored thresholds, a JSON file with `thresholds`, or that value itself."""
THRESHOLDS_SIGNATURE = rb'\{\s*"version": \d+,\s*"thresholds": \{'

_MEASURE_THEM = (
    "Give a number, or measure them with `evaluate --save-thresholds FILE` on validation images and give that FILE "
    "as the score threshold."
)


def given_thresholds(choice: ScoreThreshold) -> Thresholds | None:
    """Return the thresholds that the user gave, or None for "auto"."""
    if isinstance(choice, Thresholds):
        return choice
    if isinstance(choice, str) and choice == "auto":
        return None
    if isinstance(choice, str | os.PathLike):
        return read_thresholds(Location.of(choice))
    if isinstance(choice, Mapping):
        return _parsed(choice, "score_threshold")
    return Thresholds(choice.item() if hasattr(choice, "item") else choice)


def stored_thresholds(detector: "ReadyDetector | None") -> Thresholds:
    """Return the thresholds that "auto" stands for, or refuse. A results file has no `detector`."""
    if detector is None:
        raise InputError(f"A results file stores no score thresholds, so there is no `auto`. {_MEASURE_THEM}")
    if detector.thresholds is None:
        raise InputError(
            "This model stores no score thresholds, so there is no `auto`. A checkpoint gets them when its run "
            f"evaluates it and it finds an object, and passes them on to its exports. {_MEASURE_THEM}"
        )
    if detector.is_quantized:
        logger.warning(
            "The stored thresholds were measured before the model was quantized, which shifts its scores. `evaluate` "
            "shows how they hold for this export, and its --save-thresholds measures the export's own."
        )
    return detector.thresholds


def for_classes(thresholds: Thresholds, classes: Sequence[str]) -> Thresholds:
    """Key the thresholds by these spellings of the names. Those of other classes are dropped with a warning."""
    same = match_names(thresholds.classes, classes, synonyms=True)
    if thresholds.classes and not same:
        raise InputError(
            f"The score thresholds are for the classes {show(list(thresholds.classes))}, and the detections are of "
            f"{show(list(classes))}. Give the thresholds of this model, or a number."
        )
    if unknown := [
        name for name, value in thresholds.classes.items() if name not in same and value != thresholds.overall
    ]:
        logger.warning("No class is named %s, so those score thresholds are not used.", show(unknown))
    return Thresholds(thresholds.overall, {own: thresholds.classes[name] for name, own in same.items()})


def read_thresholds(file: Location) -> Thresholds:
    """Read the `thresholds` of a file of --save-thresholds, a metrics.json or an export.json."""
    try:
        content = json.loads(file.read())
    except FileNotFoundError:
        raise InputError(
            f"The score threshold is {str(file)!r}, and there is no such file. Give a number from 0 to 1, auto, or a "
            "file of `evaluate --save-thresholds`."
        ) from None
    except InputError:
        raise
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or content.get("thresholds") is None:
        raise InputError(f"{file} holds no score thresholds. {_MEASURE_THEM}")
    return _parsed(content["thresholds"], f"{file}: thresholds")


def write_thresholds(path: Path, thresholds: Thresholds) -> None:
    with replacing(path) as file:
        file.write(_as_text(thresholds))


def require_unedited(path: Path) -> None:
    """Refuse to replace a file of `write_thresholds` in which a user has changed something."""
    if not (path.is_file() and path.stat().st_size):
        return
    with suppress(InputError):
        if json.loads(_as_text(read_thresholds(Location.of(path)))) == json.loads(path.read_bytes()):
            return
    raise InputError(f"{path} has been edited, so it is never overwritten. Give --save-thresholds a new file.")


def _as_text(thresholds: Thresholds) -> str:
    checksum = hashlib.sha256(json.dumps(asdict(thresholds)).encode()).hexdigest()[:12]
    content = {"version": 1, "thresholds": asdict(thresholds), "checksum": checksum}
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def _parsed(content: Any, name: str) -> Thresholds:
    try:
        return Thresholds(**content)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (TypeError, AttributeError):
        raise InputError(f'{name} must look like {{"overall": 0.5, "classes": {{"cat": 0.7}}}}.') from None
