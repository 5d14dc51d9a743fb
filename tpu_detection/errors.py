"""The error for faults that the user can mend."""


class InputError(ValueError):
    """A bad file, argument or setting. The message names it, the cause and the way out.

    The command line prints the message without a traceback.
    """
