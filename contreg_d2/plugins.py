"""Plug-ins: other packages that register detectors, regularisers, data, label formats, keys or hooks.

A plug-in is a module, and importing it registers its parts. It is imported because the user names it, or
because its package lists it in the entry-point group `contreg_d2.plugins`. No file ever causes an import.
"""

import importlib
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from contreg_d2.errors import UserError

__all__ = ["load_plugins", "register_config", "register_hook"]

ENTRY_POINT_GROUP = "contreg_d2.plugins"

ConfigFunction = TypeVar("ConfigFunction", bound=Callable[[Any], Any])
CONFIG_FUNCTIONS: list[Callable[[Any], Any]] = []
HOOK_BUILDERS: list[Callable[[Any], Any]] = []
DATA_SET_PLUGINS: dict[str, str] = {}  # by the name in Detectron2's DatasetCatalog
_named: list[str] = []


def register_config(add_keys: ConfigFunction) -> ConfigFunction:
    """Decorates a function `add_keys(cfg)` that adds keys, with their defaults, to every new config."""
    CONFIG_FUNCTIONS.append(add_keys)
    return add_keys


def register_hook(build: ConfigFunction) -> ConfigFunction:
    """Decorates a function `build(cfg)` that returns a Detectron2 `HookBase` for each run, or None.

    It is called in every process of the run, with the resolved config.
    """
    HOOK_BUILDERS.append(build)
    return build


def load_plugins(modules: Iterable[str] = ()) -> None:
    """Import the installed plug-ins, then `modules`, which may also lie in the working folder."""
    for module in _installed():
        _import(module)
    for module in modules:
        # Last, so that a stray file cannot stand in for a library.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        _import(module)
        if module not in _named:
            _named.append(module)


def plugin_flags() -> list[str]:
    """The `--plugin` flags that give another process the plug-ins of this one."""
    return [f"--plugin={module}" for module in _named]


def plugin_of(part: Any) -> str | None:
    """The module to import for a class or function, or None if it comes with this project or Detectron2."""
    module = part.__module__
    if module.partition(".")[0] in ("contreg_d2", "detectron2"):
        return None
    return next((name for name in (*_named, *_installed()) if module.startswith(f"{name}.")), module)


def require_plugins(modules: Iterable[str]) -> None:
    """Refuse to go on unless these modules have been imported."""
    for module in modules:
        if module not in sys.modules:
            raise UserError(
                f"the plug-in {module} is needed: install its package, or pass --plugin {module} "
                "(in Python, import it first)"
            )


@cache
def _installed() -> list[str]:
    return sorted({point.module for point in entry_points(group=ENTRY_POINT_GROUP)})


def _import(module: str) -> None:
    if module.endswith(".py") or not all(map(str.isidentifier, module.split("."))):
        raise UserError(f"the plug-in {module!r} is not a module's name; for my_plugin.py, say my_plugin")
    known = _data_sets()
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"the plug-in {module} cannot be imported: {error}") from error
    DATA_SET_PLUGINS.update(dict.fromkeys(_data_sets() - known, module))


def _data_sets() -> set[str]:
    # Some commands work without Detectron2, and start seconds sooner.
    return set(getattr(sys.modules.get("detectron2.data.catalog"), "DatasetCatalog", ()))
