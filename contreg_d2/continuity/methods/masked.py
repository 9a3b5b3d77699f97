"""Masked continuity: the student predicts, from the neighbours of hidden cells, what a teacher sees there."""

from dataclasses import dataclass

from torch import Tensor

from contreg_d2.continuity.registry import ContinuitySettings, TaughtMethod, register_method, require
from contreg_d2.continuity.terms import Term, distance

from .multi_continuity import MaskedPredictor


@register_method("masked")
class MaskedContinuity(TaughtMethod):
    """δ between the teacher's embedding of each hidden cell and the student's guess from its neighbours."""

    @dataclass(frozen=True)
    class Options:
        hidden_share: float = 0.3
        block: int = 16  # the side of a hidden square, in pixels

        def __post_init__(self) -> None:
            require(self, "hidden_share", lambda share: 0 < share < 1, "above 0 and below 1")
            require(self, "block", lambda side: side >= 2, "at least 2")

    def __init__(self, channels: int, settings: ContinuitySettings) -> None:
        super().__init__(channels, settings)
        self.predictor = MaskedPredictor(channels, (3, 3))

    def against(self, z: Tensor, target: Tensor, weights: Tensor, valid: Tensor) -> dict[str, Term]:
        guess = self.predictor(z.where(valid[:, None], 0))
        return {"masked": Term(distance(guess, target, self.settings.discrepancy), weights * valid)}
