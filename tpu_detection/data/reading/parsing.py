"""Text, JSON, YAML and XML as people save them, and the values inside. Nothing here runs code from a file."""

import codecs
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import yaml
from bs4.dammit import EncodingDetector, UnicodeDammit
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from tpu_detection.core.class_names import told_apart
from tpu_detection.data.reading import limits
from tpu_detection.data.reading.problems import Fault, Problems, show

EXPORT_AGAIN = "Mend it, or export the labels again"
NUMBER_LIMIT = 1e15
"""No coordinate or area is this large, and sums and products of smaller numbers cannot overflow."""

_WINDOWS = "windows-1252"
_DECIMAL_COMMA = re.compile(r"\s*[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?\s*")


def read_text(path: Path, limit: int, problems: Problems) -> str:
    try:
        if (size := path.stat().st_size) > limit:
            raise Fault(
                f"The file is over the limit of {limit // limits.MIB:,} MiB",
                "Check that it is a label file, and divide it if so",
                f"{size:,} bytes",
                path,
            )
        data = path.read_bytes()
    except OSError as error:
        raise Fault("The file cannot be read", "Check its permissions", str(error.strerror), path) from None
    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE):  # The library takes an empty text for a failure.
        return ""
    # Tools declare UTF-16 and write UTF-8, so of Unicode only the bytes are believed.
    declared = re.sub(r"^utf.*", "", EncodingDetector.find_declared_encoding(data) or "")
    encodings = [each for each in (declared, json.detect_encoding(data), _WINDOWS) if each]
    text = UnicodeDammit(data, encodings)
    if text.original_encoding not in encodings or text.contains_replacement_characters:
        raise Fault("The file's text is neither Unicode nor Windows-1252", "Open it, and save it as UTF-8", file=path)
    if text.original_encoding == _WINDOWS != declared:
        fault = Fault("The file is not UTF-8, and was read as Windows-1252", "If names look wrong, save it as UTF-8")
        problems.warn(fault, path)
    return text.unicode_markup or ""


def read_lines(path: Path, problems: Problems) -> list[tuple[int, str]]:
    """The lines that hold something, with their numbers."""
    lines = re.split(r"\r*\n|\r", read_text(path, limits.TEXT_BYTES, problems))
    stripped = (line.replace("\ufeff", "").rstrip("\x1a").strip() for line in lines)
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


def read_json(path: Path, problems: Problems, object_hook: Callable[[dict], Any] | None = None) -> Any:
    text = read_text(path, limits.JSON_BYTES, problems)
    try:
        return json.loads(text, object_hook=object_hook, strict=False)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Fault("The file is not valid JSON", EXPORT_AGAIN, str(error) if text else "it is empty") from None


class _TextLoader(yaml.BaseLoader):
    """Builds only strings, lists and dicts, so that classes named `no` or `1.10` keep their names."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > limits.NESTING:
            raise _too_deep()
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if isinstance(value, yaml.ScalarNode) and mapping[key.value] != value.value:
                where = f"line {key.start_mark.line + 1}: {show(key.value)}"
                raise Fault("A key has two different values", "Remove one", where)
        return mapping


def read_yaml(path: Path, problems: Problems) -> Any:
    # Tabs and the no-break spaces of a pasted web page look like spaces, and YAML refuses both.
    text = read_text(path, limits.YAML_BYTES, problems).replace("\xa0", " ").expandtabs(4)
    try:
        return yaml.load(text, _TextLoader)
    except RecursionError:
        raise _too_deep() from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Fault("The file is not valid YAML", EXPORT_AGAIN, " ".join(str(error).split())) from None


def read_xml(path: Path, problems: Problems) -> Element:
    """The root element, with namespaces taken off the tags."""
    text = read_text(path, limits.TEXT_BYTES, problems).lstrip()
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
    """A finite number, also from a string. `1,234` could be either of two, and is refused."""
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value):
        value = value.replace(",", ".")
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < NUMBER_LIMIT:
        raise Fault("A value is not a usable number", EXPORT_AGAIN, f"{what} is {show(value)}")
    return result


def whole_number(value: Any, what: str) -> int:
    result = number(value, what)
    if not result.is_integer():
        raise Fault("A value is not a whole number", EXPORT_AGAIN, f"{what} is {show(value)}")
    return int(result)


def numbers(values: Any, what: str) -> np.ndarray:
    """A flat array, from a list of numbers or of points."""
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
    """7, 7.0 and "7" are one id."""
    if type(value) is int:
        return value
    if isinstance(value, float):
        return whole_number(value, what)
    if not isinstance(value, str) or not value.strip():
        raise Fault("An id is missing", EXPORT_AGAIN, f"{what} is {show(value)}")
    whole = re.fullmatch(r"(0|-?[1-9][0-9]{0,30})(\.0+)?", value.strip())
    return int(whole[1]) if whole else value.strip()


def class_name(value: Any, what: str) -> str:
    """A name that is the same however the editor spaced or composed it."""
    name = " ".join(str(value).replace("\0", " ").split()) if isinstance(value, str | int | float) else ""
    if not name:
        raise Fault("A name is missing", EXPORT_AGAIN, f"{what} is {show(value)}")
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def class_names(values: Iterable[Any]) -> list[str]:
    """Of a list in which each place is a category."""
    return list(told_apart({place: class_name(value, "a class") for place, value in enumerate(values)}).values())


def image_size(height: Any, width: Any) -> tuple[int, int] | None:
    """(height, width), or None where a tool wrote nothing or 0."""
    if height in (None, "") or width in (None, ""):
        return None
    size = round(number(height, "the height")), round(number(width, "the width"))
    if min(size) <= 0:
        return None
    check_pixels(size)
    return size


def check_pixels(size: tuple[int, int]) -> None:
    if size[0] * size[1] > limits.PIXELS:
        raise too_many_pixels(f"{size[1]}x{size[0]}")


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
    """A file's first and last bytes as text: enough to tell its format without parsing it."""
    try:
        with open(path, "rb") as file:
            head = file.read(size)
            file.seek(max(len(head), file.seek(0, io.SEEK_END) - size))
            data = head + file.read(size)
    except OSError:
        return ""
    # Without its zero bytes, the ASCII of UTF-16 reads as itself.
    return data.replace(b"\0", b"").decode("ascii", errors="ignore")
