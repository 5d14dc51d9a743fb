"""The main loop of one chip's process, which runs the calls that `processes` sends it.

Its logs and printed output are forwarded to the caller, so that a notebook shows them.
"""

import io
import logging
import math
import os
import pickle
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from tpu_detection.process.hurry import waiting_for
from tpu_detection.process.orphans import end_with
from tpu_detection.process.portable_errors import portable

_pipes: list[Connection] = []
_sending = threading.RLock()


def ask(*question: Any) -> Any:
    """Call `answer(*question)` in the caller's process, and return the result."""
    with waiting_for("the caller", math.inf):  # The caller has its own limit. A late answer would be misattributed.
        _send("ask", question)
        return pickle.loads(_pipes[0].recv_bytes())


def serve(descriptor: int, parent: int) -> None:
    end_with(parent)
    os.set_inheritable(descriptor, False)  # The caller learns of this process's death when the pipe closes.
    _pipes.append(pipe := Connection(descriptor))
    is_first, logger = os.environ["RANK"] == "0", logging.getLogger("tpu_detection")
    logger.addHandler(_ToCaller())
    logger.propagate = False
    if is_first:
        sys.stdout, sys.stderr = _Stream("stdout"), _Stream("stderr")
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            call = pipe.recv_bytes()
            try:
                folder, level, function, arguments = pickle.loads(call)
                os.chdir(folder)
                logger.setLevel(level if is_first else max(level, logging.WARNING))
                _send("result", function(*arguments))
            except BaseException as error:
                _send("error", portable(error, f"the process for chip {os.environ['RANK']}"))
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


def _send(kind: str, value: Any) -> None:
    message = cloudpickle.dumps((kind, value))
    with _sending:
        _pipes[0].send_bytes(message)


class _ToCaller(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send("log", logging.makeLogRecord(vars(record) | {"msg": record.getMessage(), "args": (), "exc_info": None}))


class _Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name: str) -> None:
        self._name = name

    def write(self, text: str) -> int:
        _send(self._name, text)
        return len(text)

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2

    def isatty(self) -> bool:
        return os.isatty(self.fileno())
