"""Parsing of untrusted YAML, with limits on its length, depth and node count."""

from collections.abc import Hashable
from textwrap import shorten
from typing import Any

import yaml

MAX_DOCUMENT_LENGTH = 100_000  # in characters, both as written and with aliases expanded
MAX_NODE_COUNT = 10_000
MAX_DEPTH = 20
MAX_INTEGER_LENGTH = 100
MAX_QUOTED_LENGTH = 80
TAG_PREFIX = "tag:yaml.org,2002:"


def parse_yaml(source: str | bytes) -> Any:
    """Parse one YAML document. Dates stay strings.

    Raises:
        yaml.YAMLError: If `source` is malformed, repeats a key or exceeds a limit.
    """
    if len(source) > MAX_DOCUMENT_LENGTH:
        raise yaml.YAMLError(
            f"the document is longer than the limit of {MAX_DOCUMENT_LENGTH:,} characters"
        )
    try:
        return yaml.load(source, _LimitedLoader)
    except (OverflowError, ValueError) as error:  # the scanner, on an escape outside Unicode
        raise yaml.YAMLError(str(error)) from None


class _LimitedLoader(yaml.SafeLoader):
    """A `SafeLoader` that enforces this module's limits, and rejects repeated keys."""

    def __init__(self, source: str | bytes) -> None:
        super().__init__(source)
        self.depth = self.expanded_node_count = self.expanded_length = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Compose a node, and raise `YAMLError` beyond `MAX_DEPTH` to bound the recursion."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(
                f"line {self.line + 1} is nested more than {MAX_DEPTH} levels deep"
            )
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Construct the document, after checking its limits with aliases expanded."""
        self._check_expansion(node, depth=1)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Construct the value of `node`, and raise `YAMLError` if it is invalid for its tag."""
        try:
            return super().construct_object(node, deep)
        except (ArithmeticError, LookupError, ValueError):
            text, tag = shorten(str(node.value), MAX_QUOTED_LENGTH), node.tag
            raise _build_error(node, f"has {text!r}, which is not a valid {tag}") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise _build_error(node, "is tagged as a mapping, but is not one")
        return super().construct_mapping(node, deep)

    def _check_expansion(self, node: yaml.Node, depth: int) -> None:
        """Traverse `node` with aliases expanded, and raise `YAMLError` if it exceeds a limit.

        It accumulates `expanded_node_count` and `expanded_length`, and also rejects repeated keys.
        """
        self.expanded_node_count += 1
        if depth > MAX_DEPTH:  # this also ends an alias that contains itself
            raise _build_error(node, f"is nested more than {MAX_DEPTH} levels deep through aliases")
        if self.expanded_node_count > MAX_NODE_COUNT or self.expanded_length > MAX_DOCUMENT_LENGTH:
            raise yaml.YAMLError(
                f"with its aliases expanded, the document exceeds the limit of {MAX_NODE_COUNT:,} "
                f"values or {MAX_DOCUMENT_LENGTH:,} characters"
            )
        if isinstance(node, yaml.ScalarNode):
            self.expanded_length += len(node.value)
            if node.tag == f"{TAG_PREFIX}int" and len(node.value) > MAX_INTEGER_LENGTH:
                raise _build_error(node, f"has an integer of over {MAX_INTEGER_LENGTH} digits")
            return
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _check_unique_keys(node)
            children = [child for pair in node.value for child in pair]
        for child in children:
            self._check_expansion(child, depth + 1)


def _construct_string(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> str:
    return str(loader.construct_scalar(node))


_LimitedLoader.add_constructor(f"{TAG_PREFIX}timestamp", _construct_string)


def _check_unique_keys(node: yaml.MappingNode) -> None:
    """Raise `YAMLError` if a key of `node` is repeated or is not a scalar.

    PyYAML would let a second `train:` block replace the first.
    """
    keys = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _build_error(key, "has a list or a mapping as a key")
        if key.value in keys:
            raise _build_error(key, f"repeats the key {key.value}")
        keys.add(key.value)


def _build_error(node: yaml.Node, message: str) -> yaml.YAMLError:
    return yaml.YAMLError(f"line {node.start_mark.line + 1} {message}")
