"""The account of each label file's entries: seen = read + passed over + dropped with a cause."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Account:
    """Counts entries. An entry is what a file has for one object: a row, a shape, an element or a mask's value."""

    seen: int = 0
    read: int = 0
    """The entries that became an object of a record."""
    passed_over: int = 0
    """The entries that are no object of their own, such as a background's row or a second part of one object."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The entries that were dropped, by cause."""

    @property
    def unexplained(self) -> int:
        return self.seen - self.read - self.passed_over - self.dropped.total()


class Ledger:
    def __init__(self) -> None:
        self.accounts: dict[Path, Account] = defaultdict(Account)
        self.meant: set[str] = set()
        """The causes of drops that the user asked for, which are no loss."""

    def see(self, file: Path, count: int = 1) -> None:
        """Count a file's entries. A reader does so before it looks at any of them."""
        self.accounts[file].seen += count

    def pass_over(self, file: Path, count: int = 1) -> None:
        self.accounts[file].passed_over += count

    def total(self) -> Account:
        total = Account()
        for account in self.accounts.values():
            total.seen += account.seen
            total.read += account.read
            total.passed_over += account.passed_over
            total.dropped.update(account.dropped)
        return total


def is_much(lost: int, total: int) -> bool:
    """True if the loss is more than a few bad records, in a set of any size."""
    return lost >= 2 + total / 6


def is_most(lost: int, total: int) -> bool:
    """True if the share is too high even for something that is common, such as background images."""
    return lost >= max(3, total / 2)
