"""Choose the validation images of a set that has no validation split."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tpu_detection.core.records import Record
from tpu_detection.data.identity.copies import alike_groups, copy_groups, frame_order
from tpu_detection.data.identity.history import History, Side
from tpu_detection.wording import counted

logger = logging.getLogger(__name__)

Group = list[int]

_MOST_BLOCKS, _LEAST_BLOCK = 5, 20


@dataclass(frozen=True)
class SplitRule:
    """Hold out every Nth image by name, or else a seeded fraction."""

    every: int | None = None
    fraction: float = 0.2
    seed: int = 0
    ignores_copies: bool = False
    """True for a run that an earlier release began, which keeps the split that it had."""
    limit: int | None = None
    """The most images that `fraction` may hold out, with those that an earlier run held out."""


def hold_out(records: Sequence[Record], rule: SplitRule, history: History, others: Sequence[Record]) -> set[int]:
    """Return the indices to validate on. Images that `history` knows keep their side, and alike images share one.

    others: the images of other sets, whose sides `history` knows.
    """
    both, count = [*records, *others], len(records)
    groups = [[index] for index in range(count)] if rule.ignores_copies else alike_groups(both, own=count)
    sides = shared_in_groups([history.side(record) for record in both], groups)[:count]
    groups = [own for group in groups if (own := [index for index in group if index < count])]
    kept = {index for index, side in enumerate(sides) if side == "held out"}
    new = [group for group in groups if sides[group[0]] is None]
    has = {side for side, record in zip(sides, records, strict=True) if record.annotations}
    if joined := sum(len(group) for group in new if len(group) > 1):
        logger.info("%d images have a copy or a nearly equal frame, and stay on the same side as it.", joined)

    if count == 1:
        return kept
    if rule.every and (len(new) == len(records) or len(new) >= rule.every or "held out" in has):
        chosen = {index for group in groups[:: rule.every] if sides[group[0]] is None for index in group}
        if len(new) == len(records) or (2 * len(chosen) <= len(records) and (chosen or kept)):
            return kept | chosen

    if rule.limit and new:
        rule = replace(rule, fraction=min(rule.fraction, _room(rule.limit - len(kept), new)))
    # These are shared out separately, so that both sides have objects even where most images are background.
    labelled = [group for group in new if any(records[index].annotations for index in group)]
    background = [group for group in new if not any(records[index].annotations for index in group)]
    chosen = _share(records, labelled, rule, least=int("held out" not in has), spare=int("trained" not in has))
    chosen |= _share(records, background, rule, least=0, spare=1)
    return kept | chosen or set(background[0] if background and len(new) > 1 else ())


def shared_in_groups(sides: Sequence[Side | None], groups: Sequence[Group]) -> list[Side | None]:
    """Give each image that has no side yet the side of the known images in its group."""
    sides = list(sides)
    for group in groups:
        if known := {sides[index] for index in group} - {None}:
            for index in group:
                sides[index] = sides[index] or ("trained" if "trained" in known else "held out")
    return sides


def _room(images: int, groups: Sequence[Group]) -> float:
    """Return the share of the groups that holds at most that many images, even if both of its parts round up."""
    return max(images - 0.01, 0) / sum(map(len, groups))


def _share(records: Sequence[Record], groups: list[Group], rule: SplitRule, *, least: int, spare: int) -> set[int]:
    """Choose the rule's share of the groups' images. Take at least `least`, and leave at least `spare`."""

    def rank(group: Group) -> bytes:
        """Rank by a hash of the name, so that the choice survives another format, machine or added image."""
        return hashlib.sha256(f"{rule.seed}/{records[group[0]].path.stem}".encode(errors="replace")).digest()

    total, fraction = sum(map(len, groups)), 1 / rule.every if rule.every else rule.fraction
    wanted = min(max(round(fraction * total), least), total - spare)
    chosen: set[int] = set()
    rest = []
    for group in sorted(groups, key=rank):
        if len(chosen) + len(group) <= wanted:
            chosen.update(group)
        else:
            rest.append(group)
    if 2 * len(chosen) >= wanted or not least:
        return chosen
    smallest = min(rest, key=len)
    if len(rest) > 1 or not spare:  # A validation set that is too large is a lesser fault than a clip that is cut.
        return chosen.union(smallest)
    blocks = _blocks([records[index] for index in smallest], wanted - len(chosen))
    return chosen.union(smallest[place] for place in blocks)


def _blocks(clip: Sequence[Record], wanted: int) -> set[int]:
    """Choose a few long stretches from all over one clip, so that few held-out frames have a neighbour in training."""
    places = {index: place for place, index in enumerate(frame_order(clip))}
    frames = sorted(copy_groups(clip), key=lambda copies: places[copies[0]])
    wanted = min(max(round(wanted * len(frames) / len(clip)), 1), len(frames) - 1)
    if not wanted:
        return set()
    count = min(max(wanted // _LEAST_BLOCK, 1), _MOST_BLOCKS)
    blocks = counted(count, "block")
    logger.info("%d images are nearly equal, as in one clip, so they are held out in %s.", len(clip), blocks)
    ends = [len(frames) * (block + 1) // count for block in range(count)]
    return {index for end in ends for copies in frames[end - wanted // count : end] for index in copies}
