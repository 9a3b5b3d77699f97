"""The Multi-Continuity Loss: each cell is predicted from its neighbours, in 1D and in 2D."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from contreg_d2.continuity.registry import (
    ContinuityMethod,
    ContinuitySettings,
    register_method,
    require,
    require_not_negative,
)
from contreg_d2.continuity.terms import RowOrder, Term, distance


class MaskedPredictor(nn.Module):
    """Predicts each cell of a B×D×h×w map from the rest of its window."""

    mask: Tensor

    def __init__(self, channels: int, kernel: tuple[int, int]) -> None:
        super().__init__()
        self.context = nn.Conv2d(channels, channels, kernel)
        # Pointwise, since a second spatial layer would carry the centre back in.
        self.output = nn.Conv2d(channels, channels, 1)
        self._centre = (kernel[0] // 2, kernel[1] // 2)
        mask = torch.ones(kernel)
        mask[self._centre] = 0
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, z: Tensor) -> Tensor:
        hidden = F.conv2d(z, self.context.weight * self.mask, self.context.bias, padding=self._centre)
        return self.output(F.gelu(hidden))


@register_method("mc")
class MultiContinuity(ContinuityMethod):
    """δ between each embedding and its prediction from the row-by-row sequence (1d) and the map (2d)."""

    @dataclass(frozen=True)
    class Options:
        beta1: float = 0.04
        beta2: float = 0.04
        kernel_1d: int = 5
        kernel_2d: int = 3
        stop_gradient: bool = False  # no gradient through the prediction's target

        def __post_init__(self) -> None:
            require_not_negative(self, "beta1 beta2")
            require(self, "kernel_1d kernel_2d", lambda side: side >= 3 and side % 2, "odd and at least 3")

    def __init__(self, channels: int, settings: ContinuitySettings) -> None:
        super().__init__(channels, settings)
        self.along_sequence = MaskedPredictor(channels, (1, settings.kernel_1d))
        self.across_map = MaskedPredictor(channels, (settings.kernel_2d, settings.kernel_2d))

    @property
    def coefficients(self) -> dict[str, float]:
        return {"1d": self.settings.beta1, "2d": self.settings.beta2}

    def forward(self, z: Tensor, weights: Tensor, valid: Tensor) -> dict[str, Term]:
        z = z.where(valid[:, None], 0)
        order = RowOrder(valid)
        from_sequence = self._error(self.along_sequence, order.read(z)[:, :, None])
        weights = weights * valid
        return {
            "1d": Term(order.restore(from_sequence[:, 0]), weights),
            "2d": Term(self._error(self.across_map, z), weights),
        }

    def _error(self, predictor: MaskedPredictor, z: Tensor) -> Tensor:
        target = z.detach() if self.settings.stop_gradient else z
        return distance(predictor(z), target, self.settings.discrepancy)
