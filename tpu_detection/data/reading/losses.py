"""Close the ledger: no entry vanishes, and a set that has lost much is not ready to train."""

from tpu_detection.data.reading.problems import Fault, Problems


def check_balance(problems: Problems) -> None:
    """A reader stops short at an error, so only a set without one has to add up."""
    if problems.fatal:
        return
    for file, account in problems.ledger.accounts.items():
        if account.unexplained:
            cause = "The objects that were read or dropped do not add up to the file's entries"
            detail = f"{account.seen:,} entries, and {account.seen - account.unexplained:,} accounted for"
            problems.error(Fault(cause, "Export it in another format, and report this as a bug", detail), file)
