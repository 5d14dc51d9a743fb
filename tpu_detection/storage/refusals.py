"""Tell a denial of access from a temporary failure. Each store's client reports it in its own way."""

import re

_STATUSES = (401, 403)
_CLASSES = re.compile(r"PermissionError|RefreshError|\w*(Credentials|Authentication)(Error|Exception)")
_GCS_WORDS = ("Forbidden", "Bucket is requester pays")
"""gcsfs raises these as a plain OSError and ValueError."""


def lacks_rights(error: BaseException) -> bool:
    answers = (error, getattr(error, "response", None))
    return (
        any(getattr(each, name, None) in _STATUSES for each in answers for name in ("code", "status", "status_code"))
        or any(_CLASSES.fullmatch(kind.__name__) for kind in type(error).__mro__)
        or (not isinstance(error, FileNotFoundError) and str(error).startswith(_GCS_WORDS))
        # fsspec calls a web address missing, whatever the server said.
        or (error.__cause__ is not None and lacks_rights(error.__cause__))
    )
