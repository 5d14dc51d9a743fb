"""Send an error to another process."""

import pickle
import traceback

import cloudpickle

from tpu_detection.errors import InputError


def portable(error: BaseException, where: str) -> BaseException:
    """A traceback cannot be pickled, so it goes along as text."""
    text = f"In {where}:\n{''.join(traceback.format_exception(error))}"
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(text)
    if isinstance(copy, Exception) and not isinstance(copy, InputError):
        vars(copy).setdefault("__notes__", []).append(text)
    return copy
