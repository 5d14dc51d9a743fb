"""The one rule by which two names mean the same class.

Case, and the spaces, hyphens and underscores between words, count only where one list tells two classes apart by them.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key")

PARENT = " [parent]"
"""Marks the category that Roboflow puts above all others, if one of those has the same name."""
_MARK = re.compile(rf"( \[\d+ of \d+\]|{re.escape(PARENT)})$")
_GAP = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")


def plain_spelling(name: str) -> str:
    """Return the form that all spellings of a name share. A gap between digits stays, since "1-2" is not "12"."""
    text = unicodedata.normalize("NFKC", name).casefold().strip()
    return _GAP.sub(lambda gap: " " * (text[gap.start() - 1] + text[gap.end()]).isdigit(), text)


def match_names(names: Iterable[str], others: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to the name of the same class among `others`, if there is one."""
    own, theirs = dict.fromkeys(names), dict.fromkeys(others)
    left, right = _by_spelling(own.keys() - theirs.keys()), _by_spelling(theirs.keys() - own.keys())
    respelt = {name: right[plain] for plain, name in left.items() if plain in right}
    return {name: respelt.get(name, name) for name in own if name in theirs or name in respelt}


def match_or_join(names: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """Match as `match_names` does, and also map "crane [1 of 2]" to "crane" if `others` has only that."""
    shared = {name: shared_name(name) for name in names if shared_name(name) != name}
    joined = match_names(shared.values(), others)
    return {name: joined[own] for name, own in shared.items() if own in joined} | match_names(names, others)


def matching_labels(names: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """Return the matches of `match_or_join` as labels, which count from 1."""
    found, labels = match_or_join(names, others), {name: label for label, name in enumerate(others, 1)}
    return {label: labels[found[name]] for label, name in enumerate(names, 1) if name in found}


def common_spellings(lists: Iterable[Iterable[str]]) -> list[dict[str, str]]:
    """Return a mapping for each list, from the names that an earlier list spells differently to that spelling."""
    known: set[str] = set()
    changes = []
    for names in map(set, lists):
        changes.append({name: other for name, other in match_names(names, known).items() if name != other})
        known |= names - changes[-1].keys()
    return changes


def told_apart(names: Mapping[Key, str]) -> dict[Key, str]:
    """Number the categories that share a name, as in "crane [1 of 2]" and "crane [2 of 2]"."""
    totals, seen = Counter(names.values()), Counter[str]()
    marked = {}
    for key, name in names.items():
        seen[name] += 1
        marked[key] = name if totals[name] == 1 else f"{name} [{seen[name]} of {totals[name]}]"
    return marked


def shared_name(name: str) -> str:
    """Return the name as its file has it, without a mark such as " [1 of 2]"."""
    return _MARK.sub("", name)


def _by_spelling(names: Iterable[str]) -> dict[str, str]:
    """Index the names by their plain spelling, leaving out those that share one."""
    spellings = {name: plain_spelling(name) for name in names}
    counts = Counter(spellings.values())
    return {plain: name for name, plain in spellings.items() if counts[plain] == 1}
