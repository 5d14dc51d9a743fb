"""Tell the user which of the package's optional dependencies to install."""

import importlib.util

from tpu_detection.errors import InputError


def install_command(extra: str) -> str:
    """Return the command that adds an extra to this package, whether it came from a checkout, a wheel or git."""
    return f'pip install "tpu-detection[{extra}]"'


def require_extra(extra: str, subject: str, *modules: str) -> None:
    """Raise an error unless all `modules` are installed. It says that `subject` needs them, and names the extra."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        python = ", with Python 3.11 or later" if {"jax", "jaxlib"} & set(missing) else ""
        raise InputError(f"{subject} needs {' and '.join(missing)}{python}. Run: {install_command(extra)}")
