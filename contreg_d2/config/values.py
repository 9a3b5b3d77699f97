"""Setting keys. yacs does the merging; this puts each value in its key's type, or says why it cannot."""

import ast
import difflib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from contreg_d2.errors import UserError

from .safe_yaml import parse_yaml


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
