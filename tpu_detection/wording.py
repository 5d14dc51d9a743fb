"""Make a noun agree with its number in a message."""


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Return text such as "1 step" or "2,000 steps". Pass `plural` if adding an s does not make it."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
