"""What every loss is made of: a discrepancy at each cell, the weight map W, and their weighted mean."""

from collections.abc import Sequence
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


def region_weights(
    boxes: Sequence[Tensor],
    image_size: tuple[int, int],
    map_size: tuple[int, int],
    gamma: float,
    *,
    mask_scale: float = 1.0,
) -> Tensor:
    """W = 1 − (1 − γ)·c, where c is the exact share of a cell inside the union of its image's boxes.

    Args:
        boxes: for each image, N×4 pixel corners (x0, y0, x1, y1). N may be 0.
        image_size, map_size: (height, width).
        mask_scale: grows or shrinks each box about its centre.

    Returns:
        B×h×w.
    """
    return 1 - (1 - gamma) * box_coverage(boxes, image_size, map_size, mask_scale=mask_scale)


def box_coverage(
    boxes: Sequence[Tensor],
    image_size: tuple[int, int],
    map_size: tuple[int, int],
    *,
    mask_scale: float = 1.0,
    margin: float = 0.0,
) -> Tensor:
    """B×h×w: the share of each cell inside the boxes, after scaling them and adding `margin` cells."""
    shares = []
    for corners in boxes:
        corners = corners.reshape(-1, 4).float()
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        halves = (corners[:, 2:] - corners[:, :2]) * (mask_scale / 2)
        axes = []
        for axis, pixels, cells in ((1, image_size[0], map_size[0]), (0, image_size[1], map_size[1])):
            centre, half = centres[:, axis] * (cells / pixels), halves[:, axis] * (cells / pixels) + margin
            axes.append(_strips(centre - half, centre + half, cells))
        (in_rows, row_shares), (in_columns, column_shares) = axes
        # The box edges cut the image into rectangles, each wholly inside or outside the union.
        inside = (in_rows.T @ in_columns).clamp(max=1)
        shares.append(row_shares @ inside @ column_shares.T)
    return torch.stack(shares).clamp(0, 1)


def _strips(starts: Tensor, ends: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """Cut one axis at every box edge. Returns boxes×strips membership and cells×strips overlap."""
    edges = torch.cat([starts, ends]).sort().values
    low, high = edges[:-1], edges[1:]
    member = (starts[:, None] <= low) & (high <= ends[:, None])
    cell = torch.arange(cells, device=edges.device)[:, None]
    return member.float(), (high.minimum(cell + 1) - low.maximum(cell)).clamp(min=0)


def border_share(
    boxes: Sequence[Tensor], image_size: tuple[int, int], map_size: tuple[int, int], mask_scale: float
) -> Tensor:
    """B×h×w: the share of each cell within half a cell of the outline of the boxes' union."""
    grown = box_coverage(boxes, image_size, map_size, mask_scale=mask_scale, margin=0.5)
    shrunk = box_coverage(boxes, image_size, map_size, mask_scale=mask_scale, margin=-0.5)
    return (grown - shrunk).clamp(min=0)


def edge_excess(images: Tensor, pixel_valid: Tensor, map_size: tuple[int, int]) -> Tensor:
    """B×h×w: by how many times its image's mean a cell's image gradient exceeds that mean, or 0."""
    grey, valid = images.float().mean(1), pixel_valid.float()
    across = grey.diff(dim=2).abs() * valid[:, :, 1:] * valid[:, :, :-1]
    down = grey.diff(dim=1).abs() * valid[:, 1:] * valid[:, :-1]
    gradient = F.pad(across, (0, 1)) + F.pad(down, (0, 0, 0, 1))
    mean = gradient.sum((1, 2), keepdim=True) / valid.sum((1, 2), keepdim=True).clamp(min=1)
    return (F.adaptive_avg_pool2d(gradient, map_size) / (mean + 1e-6) - 1).clamp(min=0)
