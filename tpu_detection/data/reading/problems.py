"""What is wrong with a data set, gathered so that the user learns all of it in one run."""

import reprlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tpu_detection.data.reading.ledger import Ledger
from tpu_detection.errors import InputError

PLACES_SHOWN = 10
WRONG_IMAGE = "Check that the labels were made on this image, at this size"


class Fault(Exception):
    """A bad file or record, raised where its name is not known.

    `cause` and `remedy` are the same for every fault of a kind, which groups them. `detail` has the values.
    `file` is for one that may be caught while another file is read.
    """

    def __init__(self, cause: str, remedy: str, detail: str = "", file: Path | None = None) -> None:
        super().__init__(cause, remedy, detail)
        self.cause, self.remedy, self.detail, self.file = cause, remedy, detail, file

    def about(self, file: Path) -> InputError:
        detail = f" ({self.detail})" if self.detail else ""
        return InputError(f"{file}: {self.cause}{detail}. {self.remedy}.")


class Place(NamedTuple):
    file: Path
    record: str
    detail: str

    def __str__(self) -> str:
        return printable(": ".join(part for part in (str(self.file), self.record, self.detail) if part))


@dataclass(frozen=True)
class Problem:
    """One kind of fault, and every place that has it."""

    fatal: bool
    cause: str
    remedy: str
    places: list[Place] = field(default_factory=list)

    def __str__(self) -> str:
        count = f" ({len(self.places):,} times)" if len(self.places) > 1 else ""
        lines = [f"{self.cause}{count}. {self.remedy}.", *map(str, self.places[:PLACES_SHOWN])]
        if len(self.places) > PLACES_SHOWN:
            lines.append(f"and {len(self.places) - PLACES_SHOWN:,} more; check-data --json lists them all")
        return "\n  ".join(lines)


class Problems:
    def __init__(self, allows_losses: bool = False) -> None:
        self._allows_losses = allows_losses
        self._by_kind: dict[tuple[bool, str, str], Problem] = {}
        self.ledger = Ledger()

    def error(self, fault: Fault, file: Path, record: str = "") -> None:
        """Note something that stops training."""
        self._add(True, fault, file, record)

    def warn(self, fault: Fault, file: Path, record: str = "") -> None:
        self._add(False, fault, file, record)

    def drop(self, fault: Fault, file: Path, record: str = "", count: int = 1) -> None:
        """Leave out `count` of the label file's entries, and say why."""
        self.warn(fault, file, record)
        if count:
            self.ledger.accounts[file].dropped[fault.cause] += count

    def lose(self, fault: Fault, file: Path, record: str = "") -> None:
        """Note that much of the set is lost, which stops training unless the user means it."""
        if self._allows_losses:
            self.warn(fault, file, record)
        else:
            remedy = f"{fault.remedy}. To go on as it is, pass --allow-losses"
            self.error(Fault(fault.cause, remedy, fault.detail), file, record)

    @contextmanager
    def at(self, file: Path, record: str = "") -> Iterator[None]:
        """Note a fault in the block as an error, and carry on after the block."""
        try:
            yield
        except Fault as fault:
            self.error(fault, file, record)

    @property
    def fatal(self) -> bool:
        return any(problem.fatal for problem in self._by_kind.values())

    def blamed(self) -> list[Path]:
        """Return the files that have errors."""
        return list({place.file: None for each in self._by_kind.values() if each.fatal for place in each.places})

    def withdraw_errors(self, files: Collection[Path]) -> None:
        for kind, problem in list(self._by_kind.items()):
            problem.places[:] = [place for place in problem.places if not (problem.fatal and place.file in files)]
            if not problem.places:
                del self._by_kind[kind]

    def of_cause(self, cause: str) -> Problem:
        return next(problem for problem in self._by_kind.values() if problem.cause == cause)

    def errors_first(self) -> tuple[Problem, ...]:
        return tuple(sorted(self._by_kind.values(), key=lambda problem: not problem.fatal))

    def _add(self, fatal: bool, fault: Fault, file: Path, record: str) -> None:
        kind = (fatal, fault.cause, fault.remedy)
        self._by_kind.setdefault(kind, Problem(*kind)).places.append(Place(fault.file or file, record, fault.detail))


def refusal(path: Path, problems: Sequence[Problem]) -> InputError:
    errors = [str(problem) for problem in problems if problem.fatal]
    return InputError("\n".join([f"The data set at {path} cannot be used.", *errors]))


_short = reprlib.Repr()
_short.maxlevel, _short.maxstring = 2, 120


def show(value: object) -> str:
    """Quote a value from a file, briefly however large it is."""
    return _short.repr(value)


def show_size(size: tuple[int, int]) -> str:
    return f"{size[1]}x{size[0]}"


def printable(text: str) -> str:
    """Escape what a terminal would obey or could not encode."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
