"""Unpack a Hugging Face data set, or its Parquet file, into image files and a metadata.jsonl in the cache."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from tpu_detection.data.pixels.images import IMAGE_SUFFIXES
from tpu_detection.data.reading.discovery import named_split
from tpu_detection.data.reading.problems import Fault, show
from tpu_detection.errors import InputError
from tpu_detection.extras import install_command
from tpu_detection.storage.atomic_file import atomic_write
from tpu_detection.storage.location import Location, cache_folder

METADATA, CLASS_NAMES = "metadata.jsonl", "class_names.json"
_ROWS_AT_ONCE = 32
_LAYOUT = 2
"""The version of an unpacked copy's layout. A copy with another version is not used."""


def as_files(data: Any, val_data: Any) -> list[str] | None:
    """Unpack a Dataset or DatasetDict of the library `datasets`, and return the path. Return None for other data."""
    library = sys.modules.get("datasets")
    if not hasattr(library, "DatasetDict") or library is None:
        return None
    if isinstance(data, library.IterableDataset | library.IterableDatasetDict):
        raise InputError("data is a streamed data set, which cannot be shuffled by step. Load it without streaming.")
    if not isinstance(data, library.Dataset | library.DatasetDict):
        return None
    if val_data is not None and not (isinstance(data, library.Dataset) and isinstance(val_data, library.Dataset)):
        raise InputError("With a Hugging Face data set, data and val_data must each be one split of it.")
    given = data if isinstance(data, dict) else {"train": data} | ({} if val_data is None else {"val": val_data})
    splits = {named_split(str(name)): _as_shown(split) for name, split in given.items()}
    if None in splits or len(splits) < len(given):
        raise InputError(f"data has the splits {list(given)}. Pass one as data, and another as val_data.")

    def unpack(folder: Path) -> None:
        for name, split in splits.items():
            batches = split.with_format("arrow").iter(_ROWS_AT_ONCE)
            _write(folder / str(name), split.features, batches, Path.cwd())

    try:
        return [str(_cached(str([(name, split._fingerprint) for name, split in splits.items()]), unpack))]
    except Fault as fault:
        raise fault.about(Path("data")) from None


def _as_shown(split: Any) -> Any:
    """Return the split with only the columns that its rows show. A format such as "torch" changes only their types."""
    shown = split.format
    if shown["type"] == "custom":
        raise InputError(
            "The Hugging Face data set has a transform, which may give other rows at each read, but its rows are read "
            "only once. To use what it gives, apply it with data.with_format(None).map(transform, batched=True). To "
            "use the stored rows, pass data.with_format(None)."
        )
    if shown["output_all_columns"] or set(shown["columns"]) >= set(split.column_names):
        return split
    return split.select_columns(shown["columns"])


def unpack_parquet(file: Path) -> Path:
    """Unpack a Parquet file, and return the path of its metadata.jsonl."""
    try:
        import datasets
        import pyarrow.parquet
    except ImportError:
        raise Fault("Parquet files need the library datasets", f"Run: {install_command('datasets')}") from None

    def unpack(folder: Path) -> None:
        try:
            table = pyarrow.parquet.ParquetFile(file)
            features = datasets.Features.from_arrow_schema(table.schema_arrow)
            _write(folder, features, table.iter_batches(_ROWS_AT_ONCE), file.parent)
        except pyarrow.ArrowException as error:
            remedy = "Download it again; with git, run git lfs pull"
            raise Fault("The file is not valid Parquet", remedy, str(error)) from None

    status = file.stat()
    return _cached(f"{file.resolve()} {status.st_size} {status.st_mtime_ns}", unpack) / METADATA


def _cached(key: str, unpack: Callable[[Path], None]) -> Path:
    home = cache_folder("data", f"{_LAYOUT} {key}")
    with FileLock(home / "lock"):
        if not (home / "files").exists():
            with atomic_write(home / "files", home / "partial") as draft:
                unpack(draft)
    return home / "files"


def _write(folder: Path, features: Mapping[str, Any], batches: Iterable[Any], home: Path) -> None:
    """Write the rows and their images to `folder`. Relative paths in the rows start at `home`."""
    fields = [name for name, each in features.items() if type(each).__name__ == "Image" or _is_image_struct(each)]
    if not fields:
        raise Fault("The data set has no column of images", "Cast one with datasets.Image()", show(list(features)))
    column = "image" if "image" in fields else fields[0]
    folder.mkdir(parents=True)
    (folder / CLASS_NAMES).write_text(json.dumps(dict(_class_names(features, ""))))
    with (folder / METADATA).open("w") as file:
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image = row[column] or {}
            source = Path(image.get("path") or "image")
            suffix = source.suffix if source.suffix.lower() in IMAGE_SUFFIXES else ".jpg"
            name = f"{number:07d}_{source.stem[:80]}{suffix}"
            if image.get("bytes"):
                (folder / name).write_bytes(image["bytes"])
            elif "://" in (image.get("path") or ""):
                (folder / name).write_bytes(Location.of(image["path"]).read())
            elif (home / source).is_file():
                os.symlink((home / source).resolve(), folder / name)
            labels = {key: value for key, value in row.items() if key not in fields}
            file.write(json.dumps(labels | {"file_name": name}, default=lambda _: None) + "\n")


def _is_image_struct(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.keys() == {"bytes", "path"}


def _class_names(feature: Any, field: str) -> Iterator[tuple[str, list[str]]]:
    if hasattr(feature, "names"):
        yield field, list(feature.names)
    elif isinstance(feature, dict):
        for name, each in feature.items():
            yield from _class_names(each, f"{field}.{name}" if field else name)
    elif isinstance(feature, list) or hasattr(feature, "feature"):
        yield from _class_names(feature[0] if isinstance(feature, list) else feature.feature, field)
