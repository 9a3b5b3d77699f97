"""The settings of the regulariser. In upper case, these are the keys under MODEL.CONTINUITY."""

import math
from dataclasses import dataclass, fields
from typing import Any

from .registry import METHOD_REGISTRY, option_defaults
from .terms import DISCREPANCIES

PROJECTIONS = ("learned", "frozen", "none")
SCHEDULES = ("constant", "ramp", "decay")


@dataclass(frozen=True, init=False)
class ContinuitySettings:
    """A regulariser's name and settings, all given by keyword. The defaults give the published losses.

    The fields below hold for every method. A method's own options, such as `alpha1` of "diff", are given
    and read in the same way. docs/method.md describes each. An impossible value raises a `ValueError`.
    """

    method: str = "diff"
    weight: float = 1.0  # λ
    dim: int = 64  # D
    gamma: float = 0.3  # the weight inside boxes; 1 makes the weights uniform
    mask_scale: float = 1.0
    discrepancy: str = "l1"
    projection: str = "learned"
    normalize: bool = False  # centre and scale Z within each image
    variance_floor: float = 0.0  # penalise a channel's spatial spread below this
    schedule: str = "constant"  # λ over the run: ramp rises from 0, decay falls to 0
    border_discount: float = 0.0  # the share of W taken away along box outlines
    edge_discount: float = 0.0  # how fast W falls at image edges stronger than the image's mean
    options: tuple[tuple[str, Any], ...] = ()  # the methods' own that differ from their defaults

    def __init__(self, **given: Any) -> None:
        defaults = default_settings()
        given = dict(given.pop("options", ())) | given
        if unknown := given.keys() - defaults.keys():
            raise TypeError(f"no method has a setting called {min(unknown)}")
        vars(self).update(defaults | given)
        own = sorted(given.keys() - {field.name for field in fields(self)})
        vars(self)["options"] = tuple((name, given[name]) for name in own if given[name] != defaults[name])
        self._check()

    def __getattr__(self, name: str) -> Any:
        """An option of a method that was registered after these settings were made has its default."""
        if name not in (defaults := default_settings()):
            raise AttributeError(name)
        return defaults[name]

    def weight_at(self, progress: float) -> float:
        """λ when the share `progress` of training is done."""
        return self.weight * {"constant": 1.0, "ramp": progress, "decay": 1 - progress}[self.schedule]

    def _check(self) -> None:
        choices = {
            "method": tuple(METHOD_REGISTRY),
            "discrepancy": DISCREPANCIES,
            "projection": PROJECTIONS,
            "schedule": SCHEDULES,
        }
        for name, known in choices.items():
            require(self, name, lambda value, known=known: value in known, f"one of {', '.join(known)}")
        require_not_negative(self, "weight gamma variance_floor border_discount edge_discount")
        require(self, "gamma border_discount", lambda value: value <= 1, "between 0 and 1")
        require(self, "dim mask_scale", lambda value: 0 < value < math.inf, "above 0")
        for method in METHOD_REGISTRY.values():
            method.Options(**{name: getattr(self, name) for name in option_defaults(method)})


def default_settings() -> dict[str, Any]:
    """Every setting with its default: those that all methods share, then each method's own."""
    defaults = {field.name: field.default for field in fields(ContinuitySettings) if field.name != "options"}
    for method in METHOD_REGISTRY.values():
        defaults = option_defaults(method) | defaults
    return defaults


def require(settings: Any, names: str, holds: Any, expected: str) -> None:
    """Raise a `ValueError`, which starts with the setting's name, unless each of `names` `holds`."""
    for name in names.split():
        if not holds(value := getattr(settings, name)):
            raise ValueError(f"{name} must be {expected}, not {value!r}")


def require_not_negative(settings: Any, names: str) -> None:
    """`require` finite values from 0 up."""
    require(settings, names, lambda value: 0 <= value < math.inf, "0 or more")
