"""Download weights. Every download goes through `download`, for one timeout, one rule for retries and one message."""

import base64
import logging
import socket
import urllib.request
from collections.abc import Callable
from http.client import IncompleteRead
from pathlib import Path
from typing import TypeVar
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

import tenacity
import torch

from tpu_detection.credentials import cause_of
from tpu_detection.errors import InputError
from tpu_detection.storage.refusals import lacks_rights

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_SILENT_SECONDS = 60
_BROKEN = (IncompleteRead, ConnectionResetError)


def download(
    source: str, request: Callable[[], Result], way_out: str, passed_on: tuple[type[Exception], ...] = ()
) -> Result:
    """Call `request`, and try twice more if the transfer breaks off or the server fails. Raise InputError at the end.

    source, way_out: what the error calls the download, and what it advises.
    passed_on: errors that are the caller's to handle.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_exponential(0.25),
        stop=tenacity.stop_after_attempt(3),
        reraise=True,
    )
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(timeout or _SILENT_SECONDS)  # torch.hub would wait for ever on a silent server.
    try:
        return retrying(request)
    except passed_on:
        raise
    except Exception as error:  # urllib, torch.load and the Hub's client raise many types.
        cause = "it broke off, or arrived damaged" if isinstance(error, _BROKEN) else cause_of(error, source)
        login = "Check your login or token. " if lacks_rights(error) else ""
        # A traceback of the original error could show a URL's token.
        raise InputError(f"Cannot download {source}: {cause.rstrip('.')}. {login}{way_out}") from None
    finally:
        socket.setdefaulttimeout(timeout)


def read_url(url: str) -> bytes:
    """Return the content at a URL. A login in it is sent as a header, since urllib takes it for part of the host."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        pair = unquote(login if ":" in login else f"{login}:")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
    with urllib.request.urlopen(request) as response:
        return response.read()


def torch_hub_file(url: str) -> Path:
    """Return the path at which torch.hub caches a URL."""
    return Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])


def through_torch_hub(url: str, load: Callable[[], Result]) -> Result:
    """Call `load`, which reads a URL through torch.hub. Delete a damaged file, on which every later call would fail."""
    try:
        return load()
    except Exception as error:
        if _is_damaged(cached := torch_hub_file(url)):
            logger.warning("%s is damaged, and is deleted.", cached)
            cached.unlink()
        elif "invalid hash" not in str(error):
            raise
        raise IncompleteRead(b"") from error


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, _BROKEN) or (isinstance(error, HTTPError) and error.code >= 500)


def _is_damaged(file: Path) -> bool:
    try:
        torch.load(file, "cpu", weights_only=True)
    except Exception as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError | MemoryError)
    return False
