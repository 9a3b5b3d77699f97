"""A config as runs and checkpoints store it: readable without unused plug-ins, and by Detectron2 itself."""

import copy
from typing import Any

from detectron2.config import CfgNode, get_cfg

from contreg_d2.continuity.registry import METHOD_REGISTRY, option_defaults
from contreg_d2.errors import UserError
from contreg_d2.modeling import CRITERION_REGISTRY, MATCHER_REGISTRY
from contreg_d2.plugins import plugin_of
from contreg_d2.schema.keys import add_keys, class_counts, detector_class
from contreg_d2.schema.values import assign, flatten, value_of, with_values

from .defaults import registered_key_functions


def dump_config(cfg: CfgNode) -> str:
    """`portable_config` as YAML."""
    return portable_config(cfg).dump(allow_unicode=True)


def portable_config(cfg: CfgNode) -> CfgNode:
    """A copy whose PLUGINS names the plug-ins that it uses, and which lacks the keys of all others."""
    stored = cfg.clone()
    stored.defrost()
    values, keys = dict(flatten(cfg)), _keys_by_plugin()
    parts = [detector_class(cfg), METHOD_REGISTRY.get(cfg.MODEL.CONTINUITY.METHOD)]
    parts += [part for name, part in MATCHER_REGISTRY if name == cfg.MODEL.DETR.MATCHER]
    parts += [part for name, part in CRITERION_REGISTRY if name == cfg.MODEL.DETR.CRITERION]
    needed = {*cfg.PLUGINS, *(plugin_of(part) for part in parts if part)}
    needed |= {plugin for plugin, own in keys.items() if any(values.get(k, v) != v for k, v in own.items())}
    stored.PLUGINS = sorted(needed - {None})
    for plugin in keys.keys() - needed:
        for key in keys[plugin]:
            _remove(stored, key.split("."))
    return stored


def for_detectron2(cfg: CfgNode, *, device: str, iterations: int) -> CfgNode:
    """A resolved config, with Detectron2's own keys set so that its trainer and predictor can use it.

    DERIVED lists each change as [key, value before, value after], for `undo_derived`.

    Args:
        device: "cpu" or "cuda", in place of `auto`.
        iterations: the length of the run.
    """
    size, tiling = cfg.INPUT.SIZE, cfg.INPUT.TILING
    derived = {
        "MODEL.DEVICE": device,
        **class_counts(cfg),
        "DATALOADER.NUM_WORKERS": max(cfg.DATALOADER.NUM_WORKERS, 0),
        "SOLVER.MAX_ITER": iterations,
        # Detectron2 has mixed precision on CUDA only.
        "SOLVER.AMP.ENABLED": bool(cfg.SOLVER.AMP.ENABLED) and device != "cpu",
        "INPUT.MIN_SIZE_TRAIN": [size],
        "INPUT.MAX_SIZE_TRAIN": size,
        # With 0 its predictor leaves the image alone, and the wrapper resizes it exactly as training did.
        "INPUT.MIN_SIZE_TEST": 0 if cfg.MODEL.META_ARCHITECTURE == "ContinuityDetector" else size,
        "INPUT.MAX_SIZE_TEST": size,
    }
    if tiling.MODE == "on":
        crop = [round(size / tiling.SCALE)] * 2
        derived |= {"INPUT.CROP.ENABLED": True, "INPUT.CROP.TYPE": "absolute", "INPUT.CROP.SIZE": crop}
    before = {key: _plain(value_of(cfg, key)) for key in derived}
    changes = [[key, before[key], value] for key, value in derived.items() if before[key] != value]
    return with_values(cfg, derived | {"DERIVED": changes})


def undo_derived(cfg: CfgNode) -> None:
    """Take back, in place, what `for_detectron2` changed, except where the user has changed it again."""
    values = dict(flatten(cfg)) if cfg.DERIVED else {}
    for change in cfg.DERIVED:
        if not (isinstance(change, list) and len(change) == 3 and str(change[0]) in values):
            raise UserError(f"DERIVED must list [key, value before, value after], not {change!r}")
        key, before, after = change
        if _plain(values[key]) == after:
            assign(cfg, key, before)
    cfg.DERIVED = []


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else copy.copy(value)


def _keys_by_plugin() -> dict[str, dict[str, Any]]:
    """The keys that each plug-in adds, with their defaults."""
    own: dict[str | None, dict[str, Any]] = {}
    for method in METHOD_REGISTRY.values():
        options = {f"MODEL.CONTINUITY.{name.upper()}": v for name, v in option_defaults(method).items()}
        own.setdefault(plugin_of(method), {}).update(options)
    cfg = get_cfg()
    add_keys(cfg)
    for add in registered_key_functions():
        known = dict(flatten(cfg))
        add(cfg)
        own.setdefault(plugin_of(add), {}).update((k, v) for k, v in flatten(cfg) if k not in known)
    shipped = own[None]
    return {name: {k: keys[k] for k in keys if k not in shipped} for name, keys in own.items() if name}


def _remove(node: CfgNode, path: list[str]) -> None:
    name, *rest = path
    if rest and name in node:
        _remove(node[name], rest)
    if not (rest and node.get(name)):
        node.pop(name, None)
