"""Plain smoothing, as baselines for the continuity losses."""

import torch.nn.functional as F
from torch import Tensor

from .terms import Term, distance


def total_variation_terms(z: Tensor, weights: Tensor, valid: Tensor, discrepancy: str) -> dict[str, Term]:
    """δ from each cell to its left neighbour, and to the one above."""
    z = z.where(valid[:, None], 0)
    (left, _, above, _), (has_left, _, has_above, _) = _neighbours(z), _neighbours(valid)
    return {
        "horizontal": Term(distance(z, left, discrepancy), weights * (valid & has_left)),
        "vertical": Term(distance(z, above, discrepancy), weights * (valid & has_above)),
    }


def laplacian_terms(z: Tensor, weights: Tensor, valid: Tensor) -> dict[str, Term]:
    """L1 of the four-neighbour Laplacian, at the cells that have all four."""
    z = z.where(valid[:, None], 0)
    left, right, above, below = _neighbours(z)
    for has_neighbour in _neighbours(valid):
        valid = valid & has_neighbour
    return {"laplacian": Term((left + right + above + below - 4 * z).abs().mean(1), weights * valid)}


def _neighbours(cells: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    padded = F.pad(cells, (1, 1, 1, 1))
    return padded[..., 1:-1, :-2], padded[..., 1:-1, 2:], padded[..., :-2, 1:-1], padded[..., 2:, 1:-1]
