"""Settings as nested dicts, before they are checked. A key such as `train.epochs` is a path into them."""

from collections.abc import Iterator, Mapping
from typing import Any

Settings = dict[str, Any]


def merged(settings: Any, changes: Any) -> Any:
    """`changes` laid over `settings`, at any depth."""
    if not (isinstance(settings, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**settings, **{key: merged(settings.get(key), value) for key, value in changes.items()}}


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]


def nested(values: Mapping[str, Any]) -> Settings:
    """The inverse of `flattened`."""
    settings: Settings = {}
    for key, value in values.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        settings = merged(settings, value)
    return settings
