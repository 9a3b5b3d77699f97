"""The Differencing Loss: first and second differences along the sequence of cells."""

import torch.nn.functional as F
from torch import Tensor

from .terms import RowOrder, Term, all_valid, distance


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
        valid: B×h×w bool, false on padding.
        discrepancy: δ, "l1" or "cosine".
    """
    terms = differencing_terms(z, weights, all_valid(z) if valid is None else valid, discrepancy)
    return alpha1 * terms["first"].aggregate() + alpha2 * terms["second"].aggregate()


def differencing_terms(z: Tensor, weights: Tensor, valid: Tensor, discrepancy: str) -> dict[str, Term]:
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
    padded, real = F.pad(x, (1, 1)), F.pad(valid.to(x.dtype), (1, 1))
    before, after = padded[..., :-2], padded[..., 2:]
    has_before = real[..., 1:-1] * real[..., :-2]
    return {
        "first": (distance(x, before, discrepancy), has_before),
        "second": ((after - 2 * x + before).abs().mean(1), has_before * real[..., 2:]),
    }
