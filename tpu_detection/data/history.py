"""The images that a model's weights were trained on, and those that were held out from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tpu_detection.core.records import Record
from tpu_detection.data.identity import name_digest

Side = Literal["trained", "held out"]


@dataclass(frozen=True)
class History:
    """It holds digests and no names, and covers every run that the weights have been through."""

    trained: frozenset[str] = frozenset()
    held_out: frozenset[str] = frozenset()
    name_lengths: frozenset[int] = frozenset()
    """Where some digests are those of names: how many parts those names have, as 2 for train/a.jpg."""

    @classmethod
    def of_names(cls, trained: Sequence[str], held_out: Sequence[str]) -> "History":
        lengths = frozenset(name.count("/") + 1 for name in [*trained, *held_out])
        return cls() | cls(frozenset(map(name_digest, trained)), frozenset(map(name_digest, held_out)), lengths)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "History":
        trained, held_out = (frozenset(map(str, content[key])) for key in ("trained", "held_out"))
        return cls(trained, held_out, frozenset(map(int, content["name_lengths"])))

    def to_dict(self) -> dict[str, list[Any]]:
        return {key: sorted(values) for key, values in vars(self).items()}

    def __or__(self, other: "History") -> "History":
        trained = self.trained | other.trained
        return History(trained, (self.held_out | other.held_out) - trained, self.name_lengths | other.name_lengths)

    def extended(self, trained: Iterable[Record] = (), held_out: Iterable[Record] = ()) -> "History":
        unseen = (record for record in held_out if self.side(record) != "trained")
        return self | History(_digests(trained), _digests(unseen))

    def without_held_out(self) -> "History":
        return replace(self, held_out=frozenset())

    def side(self, record: Record) -> Side | None:
        """None for an image that is new to these weights."""
        for digests in self._ways_to_know(record):
            if not self.trained.isdisjoint(digests):
                return "trained"
            if not self.held_out.isdisjoint(digests):
                return "held out"
        return None

    def _ways_to_know(self, record: Record) -> Iterator[Sequence[str]]:
        """The surest first."""
        yield record.digests
        for length in sorted(self.name_lengths, reverse=True):
            yield [name_digest("/".join(record.path.absolute().parts[-length:]))]


def _digests(records: Iterable[Record]) -> frozenset[str]:
    return frozenset(digest for record in records for digest in record.digests)
