"""The projection φ from a detector's map to the embedding Z, and measures of Z's scale."""

from torch import Tensor, nn

PROJECTIONS = ("learned", "frozen", "none")


def build_projection(kind: str, channels: int, dim: int) -> nn.Module:
    """φ, from `channels` to `dim`, for one of PROJECTIONS."""
    if kind == "none":
        return nn.Identity()
    projection = nn.Conv2d(channels, dim, 1, bias=kind == "learned")
    if kind == "frozen":
        nn.init.orthogonal_(projection.weight)
        projection.requires_grad_(False)
    return projection


def spatial_moments(z: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance of each image's channels over its valid cells, both B×D×1×1."""
    valid = valid[:, None]
    count = valid.sum((2, 3), keepdim=True).clamp(min=1)
    mean = z.where(valid, 0).sum((2, 3), keepdim=True) / count
    return mean, (z - mean).where(valid, 0).square().sum((2, 3), keepdim=True) / count
