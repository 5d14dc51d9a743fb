"""How many objects a model must be able to find at once."""

from collections.abc import Iterable

from tpu_detection.core.records import Record
from tpu_detection.data.loading.examples import training_objects
from tpu_detection.data.loading.tiles import tiles_of


def most_objects(records: Iterable[Record], tile: int | None) -> int:
    """Return the most objects in one image, or in one tile if `tile` is given."""
    most = 0
    for record in records:
        if len(record.annotations) > most:
            views = tiles_of(record, tile) if tile else [record]
            most = max(most, *(len(training_objects(view)) for view in views))
    return most
