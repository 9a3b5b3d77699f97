"""Plain smoothing, as baselines for the continuity losses."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from contreg_d2.continuity.registry import ContinuityMethod, register_method
from contreg_d2.continuity.terms import Term, distance


class _Smoothing(ContinuityMethod):
    @dataclass(frozen=True)
    class Options:
        weighted_smoothing: bool = False

    @property
    def weighted(self) -> bool:
        return self.settings.weighted_smoothing


@register_method("tv")
class TotalVariation(_Smoothing):
    """Total variation: δ from each cell to its left neighbour, and to the one above."""

    def forward(self, z: Tensor, weights: Tensor, valid: Tensor) -> dict[str, Term]:
        z, discrepancy = z.where(valid[:, None], 0), self.settings.discrepancy
        (left, _, above, _), (has_left, _, has_above, _) = _neighbours(z), _neighbours(valid)
        return {
            "horizontal": Term(distance(z, left, discrepancy), weights * (valid & has_left)),
            "vertical": Term(distance(z, above, discrepancy), weights * (valid & has_above)),
        }


@register_method("laplacian")
class Laplacian(_Smoothing):
    """L1 of the four-neighbour Laplacian, at the cells that have all four."""

    def forward(self, z: Tensor, weights: Tensor, valid: Tensor) -> dict[str, Term]:
        z = z.where(valid[:, None], 0)
        left, right, above, below = _neighbours(z)
        for has_neighbour in _neighbours(valid):
            valid = valid & has_neighbour
        return {"laplacian": Term((left + right + above + below - 4 * z).abs().mean(1), weights * valid)}


def _neighbours(cells: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    padded = F.pad(cells, (1, 1, 1, 1))
    return padded[..., 1:-1, :-2], padded[..., 1:-1, 2:], padded[..., :-2, 1:-1], padded[..., 2:, 1:-1]
