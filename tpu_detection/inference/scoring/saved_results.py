"""Write `--save-results`: the detections in COCO's format, and which images they leave out."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tpu_detection.core.records import Split
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.identity.history import History
from tpu_detection.data.splitting.saved_split import SPLIT_SIGNATURE, SavedSplit, split_file_of
from tpu_detection.data.splitting.scored_images import default_split
from tpu_detection.errors import InputError
from tpu_detection.evaluation.metrics import Detections
from tpu_detection.evaluation.results import check_results_file, write_results
from tpu_detection.runs.run_folder import RECORD, RESULTS
from tpu_detection.storage.location import Location
from tpu_detection.storage.ownership import check_replaceable

_WAY_OUT = "Give --save-results a new file."


def check_destination(place: str | os.PathLike[str]) -> Path:
    path = check_results_file(place)
    if path.name == RESULTS and path.with_name(RECORD).exists():
        raise InputError(f"{path} holds its run's own results, and is never overwritten. {_WAY_OUT}")
    check_replaceable(_companion(path), SPLIT_SIGNATURE, _WAY_OUT)
    return path


def save(path: Path, scored: Split, detections: Detections, chosen_from: Sequence[DataSet]) -> None:
    """Write the results, and list any left-out images in a second file, since they look like ones without objects."""
    write_results(path, scored, detections)
    paths = {record.path for record in scored.records}
    records = [record for dataset in chosen_from for record in default_split(dataset).records]
    if left_out := tuple(record for record in records if record.path not in paths):
        names = SavedSplit.of(replace(scored, records=left_out), scored)
        if path.is_file():  # Not a pipe, or /dev/stdout.
            _companion(path).write(
                replace(names, digests=History().extended(left_out, scored.records)).to_json().encode()
            )
    else:
        _companion(path).remove()


def _companion(path: Path) -> Location:
    return Location.of(path.with_name(split_file_of(path)))
