"""Send an error to another process."""

import pickle
import traceback

import cloudpickle

from tpu_detection.errors import InputError


def portable(error: BaseException, where: str) -> BaseException:
    """Return a copy of the error that can be pickled. Its traceback cannot be, so that goes along as text."""
    text = f"In {where}:\n{''.join(traceback.format_exception(error))}"
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(text)
    if isinstance(copy, Exception) and not isinstance(copy, InputError):
        vars(copy).setdefault("__notes__", []).append(text)
    return copy
