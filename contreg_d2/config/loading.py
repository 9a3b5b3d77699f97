"""From a YAML file and `KEY VALUE` overrides to a checked config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from contreg_d2.errors import UserError
from contreg_d2.plugins import require_plugins
from contreg_d2.schema.keys import CONFIG_VERSION, validate
from contreg_d2.schema.values import MAX_DEPTH, apply_overrides, assign, flatten, parse_yaml, read_yaml

from .defaults import default_config
from .stored import undo_derived
from .upgrade import defaults_of, recipe_of, upgraded, version_of
from .zoo import ZOO, adopt_recipe, is_recipe, recipe_defaults, wrap_detector

# A wheel carries the shipped configs inside the package; a clone has them beside it.
_SHIPPED = [folder / "configs" for folder in Path(__file__).resolve().parents[1:3]]


def load_config(config_file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Read and check a config. A mistake in it raises a `UserError` that names the key.

    Args:
        config_file: a YAML file, or the name of a shipped one, such as "detr/r50_diff.yaml", or of one in
            Detectron2's model zoo, such as "COCO-Detection/retinanet_R_50_FPN_1x.yaml".
        overrides: dotted keys and their values in turn, such as `["SOLVER.EPOCHS", 40]`.
    Returns:
        A Detectron2 config, which may still be changed.
    """
    return load_as_of(CONFIG_VERSION, config_file, overrides)


def load_as_of(version: int, config_file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """`load_config` with the defaults and shipped recipes of `version`, for a study that began with those."""
    path, cfg = find_config(config_file), default_config()
    _merge(cfg, defaults_of(version), path)
    _merge_file(cfg, path, version, depth=0)
    as_in_file = cfg.DETECTRON2_RECIPE
    apply_overrides(cfg, overrides)
    if as_in_file != cfg.DETECTRON2_RECIPE:
        raise UserError("DETECTRON2_RECIPE chooses the defaults, so it must stand in the config file")
    adopt_recipe(cfg)
    cfg.OUTPUT_DIR = cfg.OUTPUT_DIR or str(Path("output", path.resolve().parent.name, path.stem))
    validate(cfg)
    return cfg


def config_from_text(text: str | bytes, origin: str | Path) -> CfgNode:
    """The config that a run or a checkpoint stored. `origin` names it in errors."""
    cfg = default_config()
    _merge(cfg, upgraded(parse_yaml(text, origin), origin), origin)
    return cfg


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    """The file `name` in the folder `beside`, or else among the shipped configs, or in Detectron2's zoo."""
    for folder in (beside, *_SHIPPED, ZOO):
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{name}: no such config file, and no shipped config has that name")


def own_keys(path: Path) -> list[str]:
    """The dotted keys that a user's config file sets itself. A shipped one has none."""
    shipped = any(map(path.resolve().is_relative_to, _SHIPPED))
    return [] if shipped else [key for key, _ in flatten(read_yaml(path))]


def _merge_file(cfg: CfgNode, path: Path, version: int, depth: int) -> None:
    # yacs would follow `_BASE_` too, but to files that have not been checked, and to URLs.
    if depth > MAX_DEPTH:
        raise UserError(f"{path}: _BASE_ files refer to each other, or go more than {MAX_DEPTH} deep")
    content = read_yaml(path)
    if "CONTREG_VERSION" in content:
        version = min(version, version_of(content, path))
        _merge(cfg, defaults_of(version), path)
    # Before version 2, such a file got our defaults.
    if content.get("DETECTRON2_RECIPE", version > 1 and is_recipe(content)) and not cfg.DETECTRON2_RECIPE:
        _merge(cfg, recipe_defaults(), path)
    bases = content.pop("_BASE_", [])
    for base in bases if isinstance(bases, list) else [bases]:
        _merge_file(cfg, find_config(str(base), path.parent), version, depth + 1)
    _merge(cfg, content | {"CONTREG_VERSION": CONFIG_VERSION}, path)
    for folder in filter(path.resolve().is_relative_to, _SHIPPED):
        _merge(cfg, recipe_of(version, path.resolve().relative_to(folder).as_posix()), path)


def _merge(cfg: CfgNode, content: Mapping[str, Any], origin: str | Path) -> None:
    try:
        # First, or the user would hear of the plug-in's keys and not of the plug-in.
        assign(cfg, "PLUGINS", content.get("PLUGINS", cfg.PLUGINS))
        require_plugins(map(str, cfg.PLUGINS))
        for key, value in flatten(content):
            assign(cfg, key, value)
        undo_derived(cfg)
        wrap_detector(cfg)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
