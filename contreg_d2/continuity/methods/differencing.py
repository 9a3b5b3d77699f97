"""The Differencing Loss: first and second differences along the sequence of cells."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from contreg_d2.continuity.registry import ContinuityMethod, register_method, require_not_negative
from contreg_d2.continuity.terms import RowOrder, Term, distance


@register_method("diff")
class Differencing(ContinuityMethod):
    """The Differencing Loss of one source; see `differencing_loss`."""

    @dataclass(frozen=True)
    class Options:
        alpha1: float = 0.3
        alpha2: float = 1.0
        both_axes: bool = False  # along rows and columns, with no wrap

        def __post_init__(self) -> None:
            require_not_negative(self, "alpha1 alpha2")

    @property
    def coefficients(self) -> dict[str, float]:
        return {"first": self.settings.alpha1, "second": self.settings.alpha2}

    def forward(self, z: Tensor, weights: Tensor, valid: Tensor) -> dict[str, Term]:
        terms = axial_differencing_terms if self.settings.both_axes else differencing_terms
        return terms(z, weights, valid, self.settings.discrepancy)


def differencing_loss(
    z: Tensor,
    weights: Tensor,
    alpha1: float,
    alpha2: float,
    *,
    valid: Tensor | None = None,
    discrepancy: str = "l1",
) -> Tensor:
    """α₁·Agg(δ(xᵢ₊₁, xᵢ), Wᵢ₊₁) + α₂·Agg(L1(xᵢ₊₁ − 2xᵢ + xᵢ₋₁), Wᵢ), with x being Z read row by row.

    Args:
        z: B×D×h×w embeddings.
        weights: B×h×w, from `region_weights`.
        alpha1, alpha2: the factors of the first and the second difference.
        valid: the B×h×w padding mask, false on padding.
        discrepancy: δ, "l1" or "cosine".
    """
    valid = torch.ones_like(z[:, 0], dtype=torch.bool) if valid is None else valid
    terms = differencing_terms(z, weights, valid, discrepancy)
    return alpha1 * terms["first"].aggregate() + alpha2 * terms["second"].aggregate()


def differencing_terms(z: Tensor, weights: Tensor, valid: Tensor, discrepancy: str) -> dict[str, Term]:
    """The first and second differences of the B×D×h×w `z`, read row by row."""
    order = RowOrder(valid)
    differences = _differences(order.read(z), order.valid, discrepancy)
    return {
        name: Term(order.restore(values), weights * order.restore(defined))
        for name, (values, defined) in differences.items()
    }


def axial_differencing_terms(z: Tensor, weights: Tensor, valid: Tensor, discrepancy: str) -> dict[str, Term]:
    """The same differences along rows and along columns, with no wrap at their ends."""
    z = z.where(valid[:, None], 0)
    across, down = _differences(z, valid, discrepancy), _differences(z.mT, valid.mT, discrepancy)
    terms = {}
    for name, (row_values, in_row) in across.items():
        column_values, in_column = (part.mT for part in down[name])
        count = in_row + in_column
        mean = (row_values * in_row + column_values * in_column) / count.clamp(min=1)
        terms[name] = Term(mean, weights * count)
    return terms


def _differences(x: Tensor, valid: Tensor, discrepancy: str) -> dict[str, tuple[Tensor, Tensor]]:
    """Both differences along the last axis, each with a 0/1 map of where it is defined."""
    padded, defined = F.pad(x, (1, 1)), F.pad(valid.to(x.dtype), (1, 1))
    before, after = padded[..., :-2], padded[..., 2:]
    has_before = defined[..., 1:-1] * defined[..., :-2]
    return {
        "first": (distance(x, before, discrepancy), has_before),
        "second": ((after - 2 * x + before).abs().mean(1), has_before * defined[..., 2:]),
    }
