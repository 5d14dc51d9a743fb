"""The error for problems that the user can fix."""

from tpu_detection.credentials import without_secrets


class InputError(ValueError):
    """A file, argument or setting is wrong. The message names it, and gives the cause and the fix.

    The command line prints the message without a traceback. A URL in it loses its password and tokens.
    """

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_secrets(each) if isinstance(each, str) else each for each in arguments))
