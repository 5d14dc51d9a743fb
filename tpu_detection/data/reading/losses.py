"""Check the ledger: every entry must be accounted for, and a set that has lost many is refused."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from tpu_detection.core.records import Record
from tpu_detection.data.reading.check_objects import OVERHANG, overhang
from tpu_detection.data.reading.ledger import is_most, is_much
from tpu_detection.data.reading.problems import WRONG_IMAGE, Fault, Problems
from tpu_detection.data.reading.raw_labels import DraftImage


def check_balance(problems: Problems) -> None:
    """Check that the entries add up. A set with errors need not, since a reader stops at an error."""
    if problems.fatal:
        return
    for file, account in problems.ledger.accounts.items():
        if account.unexplained:
            cause = "The objects that were read or dropped do not add up to the file's entries"
            detail = f"{account.seen:,} entries, and {account.seen - account.unexplained:,} accounted for"
            problems.error(Fault(cause, "Export it in another format, and report this as a bug", detail), file)


def review_losses(made: Sequence[tuple[DraftImage, Record]], path: Path, problems: Problems) -> None:
    """Report large losses in the whole set, or else in each split and folder, since a small one may be lost whole."""
    total = problems.ledger.total()
    lost = Counter({cause: count for cause, count in total.dropped.items() if cause not in problems.ledger.meant})
    if is_much(lost.total(), total.read + lost.total()):
        [(cause, _)] = lost.most_common(1)
        example = problems.of_cause(cause)
        detail = f"{lost.total():,} of {total.read + lost.total():,}, such as {example.places[0]}"
        problems.lose(Fault(f"Many of the labels are lost. {cause}", example.remedy, detail), path)
        return
    parts: dict[tuple[Path, str], Counter[str]] = defaultdict(Counter)
    for image, record in made:
        size = record.height, record.width
        past = sum(overhang(item.box, size) > OVERHANG for item in record.annotations)
        counts = {"given": len(image.objects), "dropped": len(image.objects) - len(record.annotations), "past": past}
        parts[path, image.split].update(counts)
        parts[record.path.parent, ""].update(counts)
    for (place, split), part in sorted(parts.items(), key=lambda item: not item[0][1]):
        # A folder may be one clip, in which an object stays on the edge throughout.
        off = part["dropped"] + part["past"] * bool(split)
        if is_most(off, part["given"]) or (split and is_much(part["dropped"], part["given"])):
            cause = "Many objects of a split or folder are unusable, outside their images or past the edge"
            problems.lose(Fault(cause, WRONG_IMAGE, f"{off:,} of {part['given']:,}"), place, split)
