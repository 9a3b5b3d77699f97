"""A config with every key: Detectron2's, this project's, each detector's and each plug-in's."""

from collections.abc import Callable
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY

import contreg_d2.modeling  # noqa: F401  registers the shipped detectors
from contreg_d2.plugins import CONFIG_FUNCTIONS, load_plugins
from contreg_d2.schema.keys import add_keys
from contreg_d2.schema.values import assign, flatten

from .zoo import recipe_defaults, wrap_detector


def add_contreg_config(cfg: CfgNode) -> None:
    """Add this project's keys to a Detectron2 config, in place, and register its detectors.

    Installed plug-ins are imported and add their keys too. docs/config.md describes each key.

    Args:
        cfg: from Detectron2's `get_cfg()`. If it has a solver of its own already, as one from
            `model_zoo.get_config` does, it keeps its values and Detectron2's defaults.
    """
    load_plugins()
    given, stock = dict(flatten(cfg)), dict(flatten(get_cfg()))
    own = {key: given[key] for key in stock if given.get(key, stock[key]) != stock[key]}
    for add in (add_keys, *registered_key_functions()):
        add(cfg)
    if "CONTREG_VERSION" not in given and any(key.startswith("SOLVER.") for key in own):
        for key, value in (recipe_defaults() | own).items():
            assign(cfg, key, value)
        wrap_detector(cfg)


def registered_key_functions() -> list[Callable[[CfgNode], Any]]:
    """The functions by which detectors and plug-ins add keys, each once."""
    detectors = [detector.add_config for _, detector in META_ARCH_REGISTRY if hasattr(detector, "add_config")]
    # A subclass inherits its parent's function.
    distinct = {getattr(function, "__func__", function): function for function in reversed(detectors)}
    return [*reversed(distinct.values()), *CONFIG_FUNCTIONS]


def default_config() -> CfgNode:
    """A new config in which every key has its default."""
    cfg = get_cfg()
    add_contreg_config(cfg)
    return cfg
