"""What a regulariser is, the table of those that are known, and their settings."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

from torch import Tensor, nn

from .terms import DISCREPANCIES, Term

PROJECTIONS = ("learned", "frozen", "none")
SCHEDULES = ("constant", "ramp", "decay")


class ContinuityMethod(nn.Module):
    """One regulariser, for one source: from an embedding to named terms. Subclasses write `forward`.

    Args:
        channels: D, the embedding's channels.
        settings: a `ContinuitySettings`, which also has the fields of this class's `Options`.
    """

    @dataclass(frozen=True)
    class Options:
        """The method's own settings, with defaults. In upper case, each is a key under MODEL.CONTINUITY."""

    def __init__(self, channels: int, settings: Any) -> None:
        super().__init__()
        self.settings = settings

    @property
    def coefficients(self) -> Mapping[str, float]:
        """The factor of each term in the loss. A term that is not named here has 1."""
        return {}

    @property
    def weighted(self) -> bool:
        """Whether the terms take the weight map W. If not, each cell that is not padding weighs 1."""
        return True

    def forward(self, z: Tensor, weights: Tensor, valid: Tensor) -> dict[str, Term]:
        """The terms, each of which is logged as `loss_continuity_<name>`.

        Args:
            z: the B×D×h×w embedding.
            weights: the B×h×w weight map, 0 on padding.
            valid: the B×h×w padding mask, false on padding.
        """
        raise NotImplementedError


class TaughtMethod(ContinuityMethod):
    """A regulariser whose target is a teacher's view of what was hidden. Subclasses write `against`.

    Their `Options` include `hidden_share` and `block`.
    """

    def against(self, z: Tensor, target: Tensor, weights: Tensor, valid: Tensor) -> dict[str, Term]:
        """As `ContinuityMethod.forward`. `target` is like `z`. `weights` is 0 where nothing is hidden."""
        raise NotImplementedError


Method = TypeVar("Method", bound=type[ContinuityMethod])
METHOD_REGISTRY: dict[str, type[ContinuityMethod]] = {}


def register_method(name: str) -> Callable[[Method], Method]:
    """Decorates a `ContinuityMethod`, making `name` a value of MODEL.CONTINUITY.METHOD."""

    def register(method: Method) -> Method:
        if name in (*METHOD_REGISTRY, "none") or not re.fullmatch(r"[A-Za-z]\w*", name):
            raise ValueError(f"a method needs a name of letters and digits that is not taken, not {name!r}")
        for other in METHOD_REGISTRY.values():
            theirs = option_defaults(other)
            for option, default in option_defaults(method).items():
                if theirs.get(option, default) != default:
                    raise ValueError(f"{other.__name__} has an option {option} too, with another default")
        METHOD_REGISTRY[name] = method
        return method

    return register


def option_defaults(method: type[ContinuityMethod]) -> dict[str, Any]:
    """A method's own settings, by name."""
    return asdict(method.Options())


@dataclass(frozen=True, init=False)
class ContinuitySettings:
    """A regulariser's name and settings, all given by keyword. The defaults give the published losses.

    The fields below hold for every method. A method's own options, such as `alpha1` of "diff", are given
    and read in the same way. docs/method.md describes each. An impossible value raises a `ValueError`.
    In upper case, they are the keys under MODEL.CONTINUITY.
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
    vicreg_weight: float = 0.0  # of the variance and covariance term, which keeps Z from collapsing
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
        require_not_negative(self, "weight gamma variance_floor vicreg_weight border_discount edge_discount")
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
