"""The Multi-Continuity Loss: each cell is predicted from its neighbours, in 1D and in 2D."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .terms import RowOrder, Term, distance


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


class MultiContinuity(nn.Module):
    """δ between each embedding and its prediction from the row-by-row sequence (1d) and the map (2d)."""

    def __init__(self, channels: int, kernel_1d: int, kernel_2d: int, stop_gradient: bool) -> None:
        super().__init__()
        self.along_sequence = MaskedPredictor(channels, (1, kernel_1d))
        self.across_map = MaskedPredictor(channels, (kernel_2d, kernel_2d))
        self._stop_gradient = stop_gradient

    def forward(self, z: Tensor, weights: Tensor, valid: Tensor, discrepancy: str) -> dict[str, Term]:
        z = z.where(valid[:, None], 0)
        order = RowOrder(valid)
        from_sequence = self._error(self.along_sequence, order.read(z)[:, :, None], discrepancy)
        weights = weights * valid
        return {
            "1d": Term(order.restore(from_sequence[:, 0]), weights),
            "2d": Term(self._error(self.across_map, z, discrepancy), weights),
        }

    def _error(self, predictor: MaskedPredictor, z: Tensor, discrepancy: str) -> Tensor:
        return distance(predictor(z), z.detach() if self._stop_gradient else z, discrepancy)
