"""Find the images of a set that are copies of one another, or nearly equal, as the frames of a clip are."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tpu_detection.core.records import Record, Thumbnail
from tpu_detection.core.sampling import spread
from tpu_detection.data.identity.history import History
from tpu_detection.data.pixels.images import read_thumbnail
from tpu_detection.process.prefetch import prefetch

Pair = tuple[int, int]

_ALIKE, _ALIKE_AS_NEIGHBOURS = 0.98, 0.9
"""The least correlation of alike thumbnails. It is lower for two images whose names follow one another."""
_MOST_COMPARED, _SAMPLED_PAIRS = 5000, 200
_SAME_PLACE = 0.02
"""How far a box may move between two frames, as a share of the image's long side."""
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{20,}\.\w+")
_NUMBER = re.compile(r"\d+")


def copy_finder(records: Sequence[Record]) -> Callable[[Record], bool]:
    """Return a function that tells whether an image of the same data is a copy of one of these."""
    keys, history = {key for record in records for key in _copy_keys(record)}, History().extended(records)
    return lambda record: not keys.isdisjoint(_copy_keys(record)) or history.side(record) is not None


def _copy_keys(record: Record) -> tuple[str, ...]:
    """Return the image's keys. Two images of one set are the same photo if they share one."""
    copy = _ROBOFLOW_COPY.fullmatch(record.path.name)
    return (*record.digests, f"roboflow {copy[1]}") if copy else record.digests


def copy_groups(records: Sequence[Record]) -> list[list[int]]:
    """Return the indices of each photo's copies."""
    return _connected(len(records), _copies(records))


def alike_groups(records: Sequence[Record], own: int | None = None) -> list[list[int]]:
    """Group the indices of images that are copies or nearly equal, directly or through others.

    own: how many of them are of one set, if the rest are of others. Roboflow's names count only among those.
    """
    order = frame_order(records)
    neighbours = [pair for pair in itertools.pairwise(order) if _same_size(*(records[index] for index in pair))]
    is_small = len(records) <= _MOST_COMPARED and all(record.thumbnail is not None for record in records)
    alike = _all_alike(records, neighbours) if is_small else _sampled_alike(records, neighbours)
    return _connected(len(records), itertools.chain(_copies(records[:own]), alike))


def frame_order(records: Sequence[Record]) -> list[int]:
    """Return the indices in order of path, with frame_9 before frame_10."""
    keys = [_NUMBER.sub(lambda number: number[0].zfill(20), str(record.path)) for record in records]
    return sorted(range(len(records)), key=keys.__getitem__)


def _copies(records: Sequence[Record]) -> Iterator[Pair]:
    first: dict[str, int] = {}
    for index, record in enumerate(records):
        for key in _copy_keys(record):
            if (earlier := first.setdefault(key, index)) != index:
                yield earlier, index


def _all_alike(records: Sequence[Record], neighbours: Sequence[Pair]) -> Iterator[Pair]:
    thumbnails = np.array([record.thumbnail.shape for record in records if record.thumbnail])
    likeness = thumbnails @ thumbnails.T
    yield from map(tuple, np.argwhere(np.triu(likeness, 1) >= _ALIKE).tolist())
    yield from (pair for pair in neighbours if likeness[pair] >= _ALIKE_AS_NEIGHBOURS)


def _sampled_alike(records: Sequence[Record], neighbours: Sequence[Pair]) -> Iterator[Pair]:
    """Yield the alike neighbours of a set that is too large to decode whole.

    They count as alike if their boxes agree, or if they are numbered in one series and a sample next to them is alike.
    Taking unlike images for alike costs little, since they only stay on one side of the split.
    """

    def is_alike(place: int) -> bool:
        first, second = (_thumbnail(records[index]) for index in neighbours[place])
        return first is not None and second is not None and first.shape @ second.shape >= _ALIKE_AS_NEIGHBOURS

    samples = spread(range(len(neighbours)), _SAMPLED_PAIRS)
    verdicts = list(prefetch(is_alike, samples))
    for place, pair in enumerate(neighbours):
        one, other = records[pair[0]], records[pair[1]]
        around = verdicts[max(bisect.bisect_right(samples, place) - 1, 0) : bisect.bisect_left(samples, place) + 1]
        if _same_boxes(one, other) or (any(around) and _series(one) == _series(other)):
            yield pair


def _thumbnail(record: Record) -> Thumbnail | None:
    return read_thumbnail(record.path) if record.thumbnail is None else record.thumbnail


def _same_size(one: Record, other: Record) -> bool:
    return (one.height, one.width) == (other.height, other.width)


def _same_boxes(one: Record, other: Record) -> bool:
    if not one.annotations or len(one.annotations) != len(other.annotations):
        return False
    most = _SAME_PLACE * max(one.height, one.width)
    pairs = zip(one.annotations, other.annotations, strict=True)
    return all(abs(a - b) <= most for first, second in pairs for a, b in zip(first.box, second.box, strict=True))


def _series(record: Record) -> tuple[object, str]:
    """Return the folder, and the name without its last number."""
    return record.path.parent, re.sub(r"\d+\D*$", "", record.path.stem.partition(".rf.")[0])


def _connected(count: int, pairs: Iterable[Pair]) -> list[list[int]]:
    """Return the connected groups. Each is sorted, as are their first members: a stored split depends on that."""
    from scipy.sparse import coo_array, csgraph  # It is slow to import.

    ends = np.fromiter(itertools.chain.from_iterable(pairs), np.int32).reshape(-1, 2).T
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(count, count))
    groups = defaultdict(list)
    for index, label in enumerate(csgraph.connected_components(graph, directed=False)[1].tolist()):
        groups[label].append(index)
    return list(groups.values())
