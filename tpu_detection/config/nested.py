"""Settings as nested dicts, before they are checked. A key such as `train.epochs` is a path into them."""

from collections.abc import Iterator, Mapping
from typing import Any

Sections = dict[str, Any]


def merged(settings: Any, changes: Any) -> Any:
    """Return `settings` with `changes` overriding them, at any depth."""
    if not (isinstance(settings, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**settings, **{key: merged(settings.get(key), value) for key, value in changes.items()}}


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]


def nested(values: Mapping[str, Any]) -> Sections:
    """Turn dotted keys back into nested dicts, which undoes `flattened`."""
    settings: Sections = {}
    for key, value in values.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        settings = merged(settings, value)
    return settings


def set_values(settings: Mapping[str, Any] | None, prefix: str = "") -> dict[str, Any]:
    """Flatten `settings` and drop the nulls, which are unset keys or sections whose keys are all commented out."""
    return {key: value for key, value in flattened(settings or {}, prefix) if value is not None}
