"""The one rule by which two names mean the same class.

Case, and the spaces, hyphens and underscores between words, count only where one list tells two classes apart by them.
Between a model and data, VOC's name for a class also matches COCO's.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key")

PARENT = " [parent]"
"""Marks the category that Roboflow puts above all others, if one of those has the same name."""
_MARK = re.compile(rf"( \[\d+ of \d+\]|{re.escape(PARENT)})$")
_GAP = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")
_COCO_FOR_VOC = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}
"""The published RT-DETRv2 and D-FINE name COCO's classes so. Their pottedplant and diningtable only lack a space."""


def plain_spelling(name: str) -> str:
    """Return the form that all spellings of a name share. A gap between digits stays, since "1-2" is not "12"."""
    text = unicodedata.normalize("NFKC", name).casefold().strip()
    return _GAP.sub(lambda gap: " " * (text[gap.start() - 1] + text[gap.end()]).isdigit(), text)


def _coco_spelling(name: str) -> str:
    return _COCO_FOR_VOC.get(plain := plain_spelling(name), plain)


def match_names(names: Iterable[str], others: Iterable[str], *, synonyms: bool = False) -> dict[str, str]:
    """Map each of `names` to the name of the same class among `others`, if there is one.

    synonyms: also match the names that are left over by VOC's and COCO's words. Data sets that are read together do
        without, since that would change the classes of a stored run.
    """
    own, theirs = dict.fromkeys(names), dict.fromkeys(others)
    found = {name: name for name in own if name in theirs}
    for spelling in (plain_spelling, _coco_spelling)[: 1 + synonyms]:
        left, right = _by_spelling(own.keys() - found, spelling), _by_spelling(theirs.keys() - found.values(), spelling)
        found |= {name: right[plain] for plain, name in left.items() if plain in right}
    return {name: found[name] for name in own if name in found}


def match_or_join(names: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """Match names and their synonyms, and also map "crane [1 of 2]" to "crane" if `others` has only that."""
    shared = {name: shared_name(name) for name in names if shared_name(name) != name}
    joined, same = (match_names(each, others, synonyms=True) for each in (shared.values(), names))
    return {name: joined[own] for name, own in shared.items() if own in joined} | same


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


def _by_spelling(names: Iterable[str], spelling: Callable[[str], str]) -> dict[str, str]:
    """Index the names by their spelling, leaving out those that share one."""
    spellings = {name: spelling(name) for name in names}
    counts = Counter(spellings.values())
    return {plain: name for name, plain in spellings.items() if counts[plain] == 1}
