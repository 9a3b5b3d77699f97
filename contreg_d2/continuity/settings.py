"""Every setting of the regulariser. In upper case, these are the keys under MODEL.CONTINUITY."""

import math
from dataclasses import dataclass, fields

from .projection import PROJECTIONS
from .terms import DISCREPANCIES

METHODS = ("mc", "diff", "tv", "laplacian")
SCHEDULES = ("constant", "ramp", "decay")
_CHOICES = {"method": METHODS, "discrepancy": DISCREPANCIES, "projection": PROJECTIONS, "schedule": SCHEDULES}


@dataclass(frozen=True, kw_only=True)
class ContinuitySettings:
    """The defaults give the published losses; the keys from `projection` on change them."""

    method: str = "diff"
    weight: float = 1.0  # λ
    dim: int = 64  # D
    gamma: float = 0.3  # the weight inside boxes; 1 makes the weights uniform
    mask_scale: float = 1.0
    discrepancy: str = "l1"
    alpha1: float = 0.3
    alpha2: float = 1.0
    beta1: float = 0.04
    beta2: float = 0.04
    kernel_1d: int = 5
    kernel_2d: int = 3
    weighted_smoothing: bool = False  # tv and laplacian use W too
    projection: str = "learned"
    normalize: bool = False  # centre and scale Z within each image
    variance_floor: float = 0.0  # penalise a channel's spatial spread below this
    stop_gradient: bool = False  # mc: no gradient through the prediction's target
    both_axes: bool = False  # diff: along rows and columns, with no wrap
    schedule: str = "constant"  # λ over the run: ramp rises from 0, decay falls to 0
    border_discount: float = 0.0  # the share of W taken away along box outlines
    edge_discount: float = 0.0  # how fast W falls at image edges stronger than the image's mean

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        for field in fields(self):
            if field.type is float:
                self._require(field.name, 0 <= getattr(self, field.name) < math.inf, "0 or more")
        for name in ("gamma", "border_discount"):
            self._require(name, getattr(self, name) <= 1, "between 0 and 1")
        for name in ("dim", "mask_scale"):
            self._require(name, getattr(self, name) > 0, "above 0")
        for name in ("kernel_1d", "kernel_2d"):
            self._require(name, getattr(self, name) >= 3 and getattr(self, name) % 2, "odd and at least 3")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    def weight_at(self, progress: float) -> float:
        """λ when the share `progress` of training is done."""
        return self.weight * {"constant": 1.0, "ramp": progress, "decay": 1 - progress}[self.schedule]
