"""Config values: read as plain data of bounded size, put in their key's type, and checked.

yacs does the merging. A file can neither run code nor exhaust memory.
"""

import ast
import difflib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from detectron2.config import CfgNode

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
        for event in yaml.parse(text, yaml.CSafeLoader):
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


class _UniqueKeyLoader(yaml.CSafeLoader):
    """PyYAML keeps the last of two equal keys, so a second SOLVER block would silently undo the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"{key.value} appears again on line {key.start_mark.line + 1}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# No key holds a date, and a folder may well be named like one.
_UniqueKeyLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _anchor_sizes(loader: Any, node: yaml.Node) -> list[list[float]]:
    """Detectron2's RetinaNet configs have Python work out their anchors. That formula is known here."""
    text = "".join(
        word for line in loader.construct_sequence(node) if type(line) is str for word in line.split()
    )
    formula = re.escape("[[x,x*2**(1.0/3),x*2**(2.0/3)]forxin[") + r"((?:\d{1,6},)*\d{1,6})\]\]"
    if not (match := re.fullmatch(formula, text)):
        raise yaml.YAMLError(
            f"line {node.start_mark.line + 1} is Python, which is never run; write its result"
        )
    return [[side * 2 ** (step / 3) for step in range(3)] for side in map(int, match[1].split(","))]


_UniqueKeyLoader.add_constructor("tag:yaml.org,2002:python/object/apply:eval", _anchor_sizes)


def flatten(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value."""
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def apply_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    """Set `KEY VALUE` pairs in place. A value may be text, as on the command line."""
    if len(overrides) % 2:
        raise UserError(f"overrides come in KEY VALUE pairs, and {overrides[-1]} has no partner")
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        assign(cfg, key, value)


def with_values(cfg: CfgNode, values: Mapping[str, Any]) -> CfgNode:
    """A frozen copy of `cfg` in which the dotted keys of `values` are changed."""
    changed = cfg.clone()
    changed.defrost()
    for key, value in values.items():
        assign(changed, key, value)
    changed.freeze()
    return changed


def assign(cfg: CfgNode, key: str, value: Any) -> None:
    """Set one dotted key in place."""
    *parents, name = str(key).split(".")
    node = cfg
    for parent in parents:
        node = node[parent] if isinstance(node.get(parent), CfgNode) else CfgNode()
    if isinstance(node.get(name), CfgNode):
        if value is None:  # all of its keys are commented out
            return
        raise UserError(f"{key} is a group of keys, so it cannot be {value!r}")
    if name not in node:
        similar = difflib.get_close_matches(str(key).upper(), dict(flatten(cfg)), n=1)
        advice = f"did you mean {similar[0]}?" if similar else "for a plug-in's key, pass --plugin MODULE"
        raise UserError(f"unknown config key {key}; {advice}")
    value = _in_type_of(node[name], key, value)
    # yacs reads text as a Python literal, which would turn a folder named 2024 into a number.
    node.merge_from_list([name, repr(value) if isinstance(value, str) else value])


def _in_type_of(current: Any, key: str, value: Any) -> Any:
    if isinstance(current, str):
        # YAML reads a bare on or off as a boolean.
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, str | int | float | Path):
            return str(value)
    elif isinstance(value, str):
        value = _parse(value, key)
    if isinstance(current, list | tuple) and isinstance(value, list | tuple):
        return type(current)(value)
    if type(current) is float and type(value) is int:
        return float(value)
    if type(value) is type(current) or (current is None and isinstance(value, bool | int | float | str)):
        return value
    kinds = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
    expected = kinds.get(
        type(current), "a single value" if current is None else "a list, such as [1, 2] or [a, b]"
    )
    raise UserError(f"{key} must be {expected}, not {value!r}")


def _parse(text: str, key: str) -> Any:
    """Text as Python writes a value, which is Detectron2's way, or else as a config file does."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return parse_yaml(f"value: {text}", key)["value"] if text.startswith("[") else text


class Rule(NamedTuple):
    """A test of one value, and the words that complete "KEY must be ..." when it fails."""

    expected: str
    holds: Callable[[Any], bool]


POSITIVE = Rule("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda value: 0 <= value < math.inf)
SHARE = Rule("between 0 and 1", lambda value: 0 <= value <= 1)
POSITIVE_SHARE = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
BELOW_ONE = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)


def one_of(choices: Collection[Any]) -> Rule:
    """The rule that a value is among `choices`."""
    return Rule(f"one of {', '.join(map(str, choices))}", lambda value: value in tuple(choices))


def are_numbers(values: Any) -> bool:
    """Whether a list holds finite numbers only."""
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def value_of(cfg: CfgNode, key: str) -> Any:
    """The value of a dotted key, such as "SOLVER.BASE_LR"."""
    return reduce(getattr, key.split("."), cfg)


def require(cfg: CfgNode, group: str, names: str, rule: Rule) -> None:
    """Raise a `UserError` that names the first key whose value breaks `rule`.

    Args:
        group: the keys' dotted parent, such as "MODEL.DETR", or "" for top-level keys.
        names: their last parts, with spaces between them.
    """
    for key in (f"{group}.{name}".lstrip(".") for name in names.split()):
        if not rule.holds(value := value_of(cfg, key)):
            raise UserError(f"{key} must be {rule.expected}, not {value!r}")
