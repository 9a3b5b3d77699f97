"""What every loss is made of: a discrepancy at each cell, and its weighted mean."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-6
DISCREPANCIES = ("l1", "cosine")


class Term(NamedTuple):
    """Discrepancies at the cells of a map, and the weight of each. Both are B×h×w."""

    values: Tensor
    weights: Tensor

    def aggregate(self) -> Tensor:
        """Σ W·d / (Σ W + ε) for each image, averaged over the batch."""
        return ((self.weights * self.values).sum((1, 2)) / (self.weights.sum((1, 2)) + EPSILON)).mean()


def distance(a: Tensor, b: Tensor, discrepancy: str) -> Tensor:
    """δ over dimension 1: the mean absolute difference, or the cosine distance."""
    if discrepancy == "l1":
        return (a - b).abs().mean(1)
    if discrepancy == "cosine":
        return 1 - F.cosine_similarity(a, b, dim=1)
    raise ValueError(f"discrepancy must be one of {', '.join(DISCREPANCIES)}, not {discrepancy!r}")


def all_valid(z: Tensor) -> Tensor:
    """The B×h×w padding mask of a B×D×h×w map that has no padding."""
    return torch.ones_like(z[:, 0], dtype=torch.bool)


class RowOrder:
    """Reads the valid cells of each map row by row, skipping padding, and puts results back."""

    def __init__(self, valid: Tensor) -> None:
        self._shape = valid.shape
        cells = valid.flatten(1)
        self._order = (~cells).argsort(dim=1, stable=True)
        self.valid = cells.gather(1, self._order)  # B×N: valid cells first

    def read(self, z: Tensor) -> Tensor:
        """B×D×h×w to B×D×N, with zeros after the last valid cell."""
        sequence = z.flatten(2).gather(2, self._order[:, None].expand(-1, z.shape[1], -1))
        return sequence.where(self.valid[:, None], 0)

    def restore(self, values: Tensor) -> Tensor:
        """B×N to B×h×w."""
        return torch.zeros_like(values).scatter(1, self._order, values).view(self._shape)
