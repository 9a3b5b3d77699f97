"""From a YAML file and `KEY VALUE` overrides to a checked config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from contreg_d2.errors import UserError
from contreg_d2.files import require_version
from contreg_d2.plugins import require_plugins

from .defaults import CONFIG_VERSION, default_config
from .migration import CORRECTIONS, RECIPE_CHANGES, is_version_1
from .safe_yaml import MAX_DEPTH, parse_yaml, read_yaml
from .stored import undo_derived
from .validation import validate
from .values import apply_overrides, assign, flatten

# A wheel carries the shipped configs inside the package; a clone has them beside it.
_SHIPPED = [folder / "configs" for folder in Path(__file__).resolve().parents[1:3]]


def load_config(config_file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Read and check a config. A mistake in it raises a `UserError` that names the key.

    Args:
        config_file: a YAML file, or the name of a shipped one, such as "detr/r50_diff.yaml".
        overrides: dotted keys and their values in turn, such as `["SOLVER.EPOCHS", 40]`.
    Returns:
        A Detectron2 config, which may still be changed.
    """
    return _load(find_config(config_file), overrides, released=False)


def load_released_config(config_file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """`load_config` with the shipped recipes as they were in version 1, for a study that began with those."""
    return _load(find_config(config_file), overrides, released=True)


def _load(path: Path, overrides: Sequence[Any], released: bool) -> CfgNode:
    cfg = default_config()
    _set_released(cfg, CORRECTIONS if released else {})
    _merge_file(cfg, path, depth=0, released=released)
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
    """The file `name` in the folder `beside`, or else among the shipped configs."""
    for folder in (beside, *_SHIPPED):
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{name}: no such config file, and no shipped config has that name")


def _merge_file(cfg: CfgNode, path: Path, depth: int, released: bool) -> None:
    # yacs would follow `_BASE_` too, but to files that have not been checked, and to URLs.
    if depth > MAX_DEPTH:
        raise UserError(f"{path}: _BASE_ files refer to each other, or go more than {MAX_DEPTH} deep")
    content = read_yaml(path)
    bases = content.pop("_BASE_", [])
    for base in bases if isinstance(bases, list) else [bases]:
        _merge_file(cfg, find_config(str(base), path.parent), depth + 1, released)
    _merge(cfg, content, path)
    for name, changes in RECIPE_CHANGES.items() if released else ():
        if any(path.resolve() == folder / name for folder in _SHIPPED):
            _set_released(cfg, changes)


def _merge(cfg: CfgNode, content: Mapping[str, Any], origin: str | Path) -> None:
    require_version(content.get("CONTREG_VERSION", CONFIG_VERSION), CONFIG_VERSION, origin)
    try:
        # First, or the user would hear of the plug-in's keys and not of the plug-in.
        assign(cfg, "PLUGINS", content.get("PLUGINS", cfg.PLUGINS))
        require_plugins(map(str, cfg.PLUGINS))
        for key, value in flatten(content):
            assign(cfg, key, value)
        undo_derived(cfg)
        if is_version_1(content):
            _set_released(cfg, CORRECTIONS)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def _set_released(cfg: CfgNode, changes: Mapping[str, tuple[Any, Any]]) -> None:
    for key, (released, _) in changes.items():
        assign(cfg, key, released)
