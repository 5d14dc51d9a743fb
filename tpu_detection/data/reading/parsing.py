"""Text, JSON, YAML and XML as people save them, and the values inside. Nothing here runs code from a file."""

import codecs
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import yaml
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from tpu_detection.core.class_names import told_apart
from tpu_detection.data.reading import limits
from tpu_detection.data.reading.problems import Fault, show
from tpu_detection.errors import InputError
from tpu_detection.storage.yaml_dialect import RepeatedKey, load_text

EXPORT_AGAIN = "Fix it, or export the labels again"
NUMBER_LIMIT = 1e15
"""No coordinate or area is this large, and sums and products of smaller numbers cannot overflow."""

_ENCODINGS = "cp1252 (Western), cp1251 (Cyrillic), gbk (Chinese), cp932 (Japanese) or cp949 (Korean)"
_DECLARATION = re.compile(rb"""\s*<\?xml[^>]*?encoding\s*=\s*["']([\w.:-]+)""")
_named_encoding: ContextVar[str | None] = ContextVar("encoding", default=None)
DECIMAL_COMMA = re.compile(r"\s*[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?\s*")


@contextmanager
def decoding_as(encoding: str | None) -> Iterator[None]:
    """Decode files that are not Unicode with `encoding`, for the length of the block."""
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise InputError(f"--encoding {encoding} is unknown. Give one such as {_ENCODINGS}.") from None
    token = _named_encoding.set(encoding)
    try:
        yield
    finally:
        _named_encoding.reset(token)


def read_text(path: Path, limit: int) -> str:
    data, named = _read_bytes(path, limit), _named_encoding.get()
    # Tools declare UTF-16 and write UTF-8, so of Unicode only the bytes are believed.
    declared = found[1].decode() if (found := _DECLARATION.match(data)) else "utf"
    if not declared.lower().startswith("utf") and (text := _decoded(data, declared)) is not None:
        return text
    kind = json.detect_encoding(data)
    text = _decoded(data, kind)
    if named and (text is None or kind == "utf-8") and not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        other = _decoded(data.removeprefix(codecs.BOM_UTF8), named)
        # A short word in a code page of two bytes a letter can be valid UTF-8 by chance, as 猫 in GBK is è.
        if text is None or (other and len(other) <= len(text) and not codecs.lookup(named).name.startswith("utf")):
            text = other
    if text is None:
        cause = f"The file's text is neither Unicode nor {named}" if named else "The file's text is not Unicode"
        raise Fault(cause, f"Name its encoding with --encoding, such as {_ENCODINGS}, or save it as UTF-8", file=path)
    return text


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except (LookupError, UnicodeError):
        return None


def ascii_value(path: Path, key: str) -> str | None:
    """Return the ASCII string under a key of a JSON file, whose other text may be in any encoding."""
    data = _read_bytes(path, limits.JSON_BYTES).replace(b"\0", b"")
    found = re.search(rb'"%b"\s*:\s*("[^"]*")' % key.encode(), data)
    return json.loads(found[1], strict=False) if found else None


def _read_bytes(path: Path, limit: int) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            cause = f"The file is over the limit of {limit // limits.MIB:,} MiB"
            raise Fault(cause, "Check that it is a label file, and divide it if so", f"{size:,} bytes", path)
        return path.read_bytes()
    except OSError as error:
        raise Fault("The file cannot be read", "Check its permissions", str(error.strerror), path) from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines that are not blank, with their numbers."""
    lines = re.split(r"\r*\n|\r", read_text(path, limits.TEXT_BYTES))
    stripped = (line.replace("\ufeff", "").rstrip("\x1a").strip() for line in lines)
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


def read_json(path: Path, object_hook: Callable[[dict], Any] | None = None) -> Any:
    text = read_text(path, limits.JSON_BYTES)
    try:
        return json.loads(text, object_hook=object_hook, strict=False)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Fault("The file is not valid JSON", EXPORT_AGAIN, str(error) if text else "it is empty") from None


def read_yaml(path: Path) -> Any:
    # Tabs and the no-break spaces of a pasted web page look like spaces, and YAML refuses both.
    text = read_text(path, limits.YAML_BYTES).replace("\xa0", " ").expandtabs(4)
    try:
        return load_text(text, limits.NESTING)
    except RepeatedKey as error:
        raise Fault("A key has two different values", "Remove one", f"line {error.line}: {show(error.key)}") from None
    except RecursionError:
        raise _too_deep() from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Fault("The file is not valid YAML", EXPORT_AGAIN, " ".join(str(error).split())) from None


def read_xml(path: Path) -> Element:
    """Return the root element, with namespaces taken off the tags."""
    text = read_text(path, limits.TEXT_BYTES).lstrip()
    depth = 0
    try:
        for event, element in iterparse(io.StringIO(text), ("start", "end")):
            element.tag = element.tag.rpartition("}")[2]
            depth += 1 if event == "start" else -1
            if depth > limits.NESTING:
                raise _too_deep()
    except DefusedXmlException:
        raise Fault("The file declares XML entities, which are not expanded", "Remove its DOCTYPE") from None
    except (ParseError, ValueError) as error:
        raise Fault("The file is not valid XML", EXPORT_AGAIN, str(error)) from None
    return element


def _too_deep() -> Fault:
    return Fault(f"The file nests more than {limits.NESTING} levels deep", "Check that it is a label file")


def number(value: Any, what: str) -> float:
    """Parse a finite number, also from a string. `1,234` is ambiguous, and is refused."""
    if isinstance(value, str) and DECIMAL_COMMA.fullmatch(value):
        value = value.replace(",", ".")
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if isinstance(value, str) and re.fullmatch(r"\s*-?\d{1,3},\d{3}\s*", value) and math.isnan(result):
        cause = "A value is not a usable number: its comma could mark decimals or thousands"
        raise Fault(cause, "Write decimals with a point, and thousands with no mark", f"{what} is {show(value)}")
    if not abs(result) < NUMBER_LIMIT:
        raise Fault("A value is not a usable number", EXPORT_AGAIN, f"{what} is {show(value)}")
    return result


def whole_number(value: Any, what: str) -> int:
    result = number(value, what)
    if not result.is_integer():
        raise Fault("A value is not a whole number", EXPORT_AGAIN, f"{what} is {show(value)}")
    return int(result)


def numbers(values: Any, what: str) -> np.ndarray:
    """Parse a list of numbers or of points into a flat array."""
    flat = [part for item in as_list(values, what) for part in (item if isinstance(item, list) else [item])]
    with suppress(TypeError, ValueError, OverflowError):  # Many times faster, where nothing is odd.
        array = np.fromiter(map(float, flat), np.float64, len(flat))
        if (np.abs(array) < NUMBER_LIMIT).all():
            return array
    return np.array([number(value, f"a value of {what}") for value in flat], dtype=np.float64)


def flag(value: Any, what: str) -> bool:
    word = value.strip().lower() if isinstance(value, str) else value
    if word in (None, "", "false", "no", "unspecified"):
        return False
    return word in ("true", "yes") or number(value, what) != 0


def identifier(value: Any, what: str) -> int | str:
    """Normalise an id, so that 7, 7.0 and "7" are the same."""
    if type(value) is int:
        return value
    if isinstance(value, float):
        return whole_number(value, what)
    if not isinstance(value, str) or not value.strip():
        raise Fault("An id is missing", EXPORT_AGAIN, f"{what} is {show(value)}")
    whole = re.fullmatch(r"(0|-?[1-9][0-9]{0,30})(\.0+)?", value.strip())
    return int(whole[1]) if whole else value.strip()


def class_name(value: Any, what: str) -> str:
    """Normalise a name, so that it is the same however the editor spaced or composed it."""
    name = " ".join(str(value).replace("\0", " ").split()) if isinstance(value, str | int | float) else ""
    if not name:
        raise Fault("A name is missing", EXPORT_AGAIN, f"{what} is {show(value)}")
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def class_names(values: Iterable[Any]) -> list[str]:
    """Parse a list of names in which each position is a category."""
    return list(told_apart({place: class_name(value, "a class") for place, value in enumerate(values)}).values())


def image_size(height: Any, width: Any) -> tuple[int, int] | None:
    """Return (height, width), or None where a tool wrote nothing or 0."""
    if height in (None, "") or width in (None, ""):
        return None
    size = round(number(height, "the height")), round(number(width, "the width"))
    if min(size) <= 0:
        return None
    check_pixels(size)
    return size


def check_pixels(size: tuple[int, int], bands: int = 1) -> None:
    if size[0] * size[1] > limits.PIXELS:
        raise too_many_pixels(f"{size[1]}x{size[0]}")
    if size[0] * size[1] * bands > limits.VALUES:
        cause = f"The image is over the limit of {limits.VALUES // 10**6} million values (pixels times bands)"
        raise Fault(cause, "Keep fewer bands, or cut it into tiles", f"{size[1]}x{size[0]} with {bands} bands")


def too_many_pixels(detail: str) -> Fault:
    cause = f"The image is over the limit of {limits.PIXELS // 10**6} million pixels"
    return Fault(cause, "Scale it down or cut it into tiles", detail)


def as_list(value: Any, what: str) -> list:
    if not isinstance(value, list):
        raise Fault("A list is missing", EXPORT_AGAIN, f"{what} is {show(value)}")
    return value


def as_dict(value: Any, what: str) -> dict:
    if not isinstance(value, dict):
        raise Fault("A record of keys and values is missing", EXPORT_AGAIN, f"{what} is {show(value)}")
    return value


def peek(path: Path, size: int = 1 << 16) -> str:
    """Return a file's first and last bytes as text, which is enough to tell its format without parsing it."""
    try:
        with open(path, "rb") as file:
            head = file.read(size)
            file.seek(max(len(head), file.seek(0, io.SEEK_END) - size))
            data = head + file.read(size)
    except OSError:
        return ""
    # Without its zero bytes, the ASCII of UTF-16 reads as itself.
    return data.replace(b"\0", b"").decode("ascii", errors="ignore")
