"""Read and write YAML, for configs and for label files."""

import math
from typing import Any

import yaml
from yaml.constructor import BaseConstructor


class RepeatedKey(yaml.YAMLError):
    def __init__(self, key: yaml.Node) -> None:
        self.key, self.line = key.value, key.start_mark.line + 1
        super().__init__(f"`{self.key}` is given again on line {self.line}.")


def load_typed(text: str | bytes, key: str = "") -> Any:
    """Read a config, or the value of its `key`. Class names such as `no` or `1.10` stay as they are written."""
    loader = _Loader(text, is_typed=True)
    node = loader.get_single_node()
    return node and loader.construct_document(loader.keep_class_names(key, node))


def load_text(text: str, most_depth: int) -> Any:
    """Read a label file as strings, lists and dicts alone. Nesting beyond `most_depth` raises RecursionError."""
    node = _Loader(text, is_typed=False, most_depth=most_depth).get_single_node()
    return node and BaseConstructor().construct_document(node)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last. A label file may repeat an equal value."""

    def __init__(self, text: str | bytes, is_typed: bool, most_depth: float = math.inf) -> None:
        super().__init__(text)
        self._is_typed, self._depth_left = is_typed, most_depth

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth_left -= 1
        if self._depth_left < 0:
            raise RecursionError
        node = super().compose_node(parent, index)
        self._depth_left += 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), dict[str, yaml.Node]()
        for key, value in (pair for pair in node.value if isinstance(pair[0], yaml.ScalarNode)):
            old = seen.get(key.value)
            if old and (self._is_typed or (isinstance(old, yaml.ScalarNode) and old.value != value.value)):
                raise RepeatedKey(key)
            seen[key.value] = self.keep_class_names(key.value, value)
        return node

    def keep_class_names(self, key: str, node: yaml.Node) -> yaml.Node:
        if self._is_typed and key == "classes" and isinstance(node, yaml.SequenceNode):
            for item in node.value:
                # A number that reads back as written stays a number, since stored runs hold the digest of that.
                if isinstance(item, yaml.ScalarNode) and str(yaml.SafeLoader("").construct_object(item)) != item.value:
                    item.tag = self.DEFAULT_SCALAR_TAG
        return node


class Dumper(yaml.SafeDumper):
    """Writes each list on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, flow_style=True)
