"""Reading YAML as plain data of bounded size, so that a file can neither run code nor exhaust memory."""

from pathlib import Path
from typing import Any

import yaml

from contreg_d2.errors import UserError

MAX_CONFIG_BYTES = 100_000
MAX_DEPTH = 16  # of nested keys, and of `_BASE_` files


def read_yaml(path: Path) -> dict[str, Any]:
    """`parse_yaml` of a file, of which no more than the limit is read."""
    with path.open("rb") as stream:
        return parse_yaml(stream.read(MAX_CONFIG_BYTES + 1), path)


def parse_yaml(text: str | bytes, origin: str | Path) -> dict[str, Any]:
    """A YAML mapping of plain data, of bounded size."""
    if len(text) > MAX_CONFIG_BYTES:
        raise UserError(f"{origin}: larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UserError(f"{origin}: nested deeper than the limit of {MAX_DEPTH}")
        content = yaml.load(text, _UniqueKeyLoader) or {}
    except (yaml.YAMLError, ValueError) as error:  # the second for a tagged value, such as `!!int x`
        raise UserError(f"{origin}: not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{origin}: expected keys with values")
    # Aliases can loop, or multiply a few lines into billions of values.
    pending: list[Any] = [content]
    for value in pending:
        if isinstance(value, dict | list):
            pending.extend(value.values() if isinstance(value, dict) else value)
        if len(pending) > MAX_CONFIG_BYTES:
            raise UserError(f"{origin}: its aliases expand past the limit of {MAX_CONFIG_BYTES:,} values")
    return content


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, so a second SOLVER block would silently undo the first."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"{key.value} appears again on line {key.start_mark.line + 1}")
                seen.add(key.value)
        return node


# No key holds a date, and a folder may well be named like one.
_UniqueKeyLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
