"""What a regulariser is, and the table of those that are known."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from .terms import Term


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
