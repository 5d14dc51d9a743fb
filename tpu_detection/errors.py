"""The error for faults that the user can mend."""

from tpu_detection.credentials import without_secrets


class InputError(ValueError):
    """A bad file, argument or setting. The message names it, the cause and the way out.

    The command line prints the message without a traceback. A URL in it loses its password and tokens.
    """

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_secrets(each) if isinstance(each, str) else each for each in arguments))
