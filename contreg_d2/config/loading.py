"""From a YAML file and `KEY VALUE` overrides to a checked config."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from contreg_d2.errors import UserError

from .defaults import CONFIG_VERSION, default_config
from .validation import validate

MAX_CONFIG_BYTES = 100_000
MAX_DEPTH = 16  # of nested keys, and of `_BASE_` files


def load_config(config_file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Read a config file, or a shipped one such as "detr/r50_diff.yaml", and apply `KEY VALUE` pairs."""
    path = find_config(config_file)
    cfg = default_config()
    _merge_file(cfg, path, depth=0)
    apply_overrides(cfg, overrides)
    cfg.OUTPUT_DIR = cfg.OUTPUT_DIR or str(Path("output", path.resolve().parent.name, path.stem))
    validate(cfg)
    return cfg


def config_from_text(text: str | bytes, origin: str | Path) -> CfgNode:
    """The config that a run or a checkpoint stored. `origin` names it in errors."""
    cfg = default_config()
    _merge(cfg, parse_yaml(text, origin), origin)
    return cfg


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    package = Path(__file__).parents[1]
    # A wheel carries the shipped configs inside the package; a clone has them beside it.
    for folder in (beside, package / "configs", package.parent / "configs"):
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{name}: no such config file, and no shipped config has that name")


def apply_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    if len(overrides) % 2:
        raise UserError(f"overrides come in KEY VALUE pairs, and {overrides[-1]} has no partner")
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        _assign(cfg, key, value)


def flatten(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value."""
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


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
    except yaml.YAMLError as error:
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


def _merge_file(cfg: CfgNode, path: Path, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UserError(f"{path}: _BASE_ files refer to each other, or go more than {MAX_DEPTH} deep")
    with path.open("rb") as stream:
        content = parse_yaml(stream.read(MAX_CONFIG_BYTES + 1), path)
    bases = content.pop("_BASE_", [])
    for base in bases if isinstance(bases, list) else [bases]:
        _merge_file(cfg, find_config(str(base), path.parent), depth + 1)
    _merge(cfg, content, path)


def _merge(cfg: CfgNode, content: Mapping[str, Any], origin: str | Path) -> None:
    if content.get("CONTREG_VERSION", CONFIG_VERSION) != CONFIG_VERSION:
        raise UserError(f"{origin}: config version {content['CONTREG_VERSION']} needs a newer contreg_d2")
    try:
        for key, value in flatten(content):
            _assign(cfg, key, value)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def _assign(cfg: CfgNode, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    node = cfg
    for parent in parents:
        node = node[parent] if isinstance(node.get(parent), CfgNode) else CfgNode()
    if isinstance(node.get(name), CfgNode):
        if value is None:  # all of its keys are commented out
            return
        raise UserError(f"{key} is a group of keys, so it cannot be {value!r}")
    if name not in node:
        similar = difflib.get_close_matches(key.upper(), dict(flatten(cfg)), n=1)
        raise UserError(f"unknown config key {key}" + (f"; did you mean {similar[0]}?" if similar else ""))
    node[name] = _convert(key, value, node[name])


def _convert(key: str, value: Any, current: Any) -> Any:
    """`value` in the type of the key's current value."""
    if isinstance(current, str):
        # YAML reads a bare on or off as a boolean, and a folder may be named 2024.
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, str | int | float | Path):
            return str(value)
    elif isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower(), CfgNode._decode_cfg_value(value))
    if isinstance(current, list | tuple) and isinstance(value, list | tuple):
        return type(current)(value)
    if type(current) is float and type(value) is int:
        return float(value)
    if current is None or type(value) is type(current):
        return value
    kinds = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
    expected = kinds.get(type(current), "a list, such as [1, 2] or ['a', 'b']")
    raise UserError(f"{key} must be {expected}, not {value!r}")
