"""What the checks of config values are written with."""

import math
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from contreg_d2.errors import UserError


class Rule(NamedTuple):
    """A test of one value, and the words that complete "KEY must be ..." when it fails."""

    expected: str
    holds: Callable[[Any], bool]


POSITIVE = Rule("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda value: 0 <= value < math.inf)
SHARE = Rule("between 0 and 1", lambda value: 0 <= value <= 1)
POSITIVE_SHARE = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
BELOW_ONE = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)


def one_of(choices: Collection[Any]) -> Rule:
    """The rule that a value is among `choices`."""
    return Rule(f"one of {', '.join(map(str, choices))}", lambda value: value in tuple(choices))


def are_numbers(values: Any) -> bool:
    """Whether a list holds finite numbers only."""
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def value_of(cfg: CfgNode, key: str) -> Any:
    """The value of a dotted key, such as "SOLVER.BASE_LR"."""
    return reduce(getattr, key.split("."), cfg)


def require(cfg: CfgNode, group: str, names: str, rule: Rule) -> None:
    """Raise a `UserError` that names the first key whose value breaks `rule`.

    Args:
        group: the keys' dotted parent, such as "MODEL.DETR", or "" for top-level keys.
        names: their last parts, with spaces between them.
    """
    for key in (f"{group}.{name}".lstrip(".") for name in names.split()):
        if not rule.holds(value := value_of(cfg, key)):
            raise UserError(f"{key} must be {rule.expected}, not {value!r}")
