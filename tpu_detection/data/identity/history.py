"""The images that a model's weights were trained on, and those that were held out from them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

from tpu_detection.core.records import Record
from tpu_detection.data.identity.image_digests import name_digest
from tpu_detection.data.identity.looks import Looks, look_of
from tpu_detection.data.pixels.images import DECODED_IMAGES

Side = Literal["trained", "held out"]
METADATA_KEY = "tpu_detection.history"
"""Where a file of weights holds its history as JSON, so that the file can be passed on alone."""


@dataclass(frozen=True)
class History:
    """Holds digests and looks (see looks.py), but no names, for every run that the weights have been through."""

    trained: frozenset[str] = frozenset()
    held_out: frozenset[str] = frozenset()
    trained_looks: frozenset[str] = frozenset()
    held_out_looks: frozenset[str] = frozenset()
    name_lengths: frozenset[int] = frozenset()
    """The numbers of parts in the names, such as 2 for train/a.jpg, if some digests are those of names."""

    @classmethod
    def of_names(cls, trained: Sequence[str], held_out: Sequence[str]) -> "History":
        lengths = frozenset(name.count("/") + 1 for name in [*trained, *held_out])
        digests = frozenset(map(name_digest, trained)), frozenset(map(name_digest, held_out))
        return cls() | cls(*digests, name_lengths=lengths)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "History":
        kinds = {each.name: int if each.name == "name_lengths" else str for each in fields(cls)}
        sets: dict[str, Any] = {key: frozenset(map(kind, content[key])) for key, kind in kinds.items()}
        Looks(sets["trained_looks"] | sets["held_out_looks"])  # It raises for a damaged one.
        return cls(**sets)

    def to_dict(self) -> dict[str, list[Any]]:
        return {each.name: sorted(getattr(self, each.name)) for each in fields(self)}

    def __or__(self, other: "History") -> "History":
        trained, looks = self.trained | other.trained, self.trained_looks | other.trained_looks
        held_out, held_out_looks = self.held_out | other.held_out, self.held_out_looks | other.held_out_looks
        return History(trained, held_out - trained, looks, held_out_looks, self.name_lengths | other.name_lengths)

    def extended(self, trained: Iterable[Record] = (), held_out: Iterable[Record] = ()) -> "History":
        sides = list(trained), [record for record in held_out if self.side(record) != "trained"]
        digests = [frozenset(digest for record in side for digest in record.digests) for side in sides]
        # Comparing looks takes time in their number, and only a torch Dataset has many.
        looks = [frozenset(filter(None, map(look_of, side if len(side) <= DECODED_IMAGES else ()))) for side in sides]
        return self | History(digests[0], digests[1], looks[0], looks[1])

    def without_held_out(self) -> "History":
        return replace(self, held_out=frozenset(), held_out_looks=frozenset())

    def side(self, record: Record) -> Side | None:
        """Return the image's side, or None if it is new to these weights. The most reliable test comes first."""
        if side := self._side_of(record.digests):
            return side
        for length in sorted(self.name_lengths, reverse=True):
            if side := self._side_of([name_digest("/".join(record.path.absolute().parts[-length:]))]):
                return side
        return "trained" if self._looks[0].shows(record) else "held out" if self._looks[1].shows(record) else None

    def _side_of(self, digests: Sequence[str]) -> Side | None:
        if not self.trained.isdisjoint(digests):
            return "trained"
        return None if self.held_out.isdisjoint(digests) else "held out"

    @cached_property
    def _looks(self) -> tuple[Looks, Looks]:
        return Looks(self.trained_looks), Looks(self.held_out_looks)
