"""The forward pass on images with hidden blocks, which feeds a taught method and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from contreg_d2.continuity import ContinuitySettings

from .detector import stack_padded


def hidden_pixels(height: int, width: int, block: int, share: float) -> Tensor:
    """H×W bool: about `share` of the squares of side `block`, drawn with PyTorch's generator for the CPU."""
    chosen = torch.rand(-(-height // block), -(-width // block)) < share
    return chosen.repeat_interleave(block, 0).repeat_interleave(block, 1)[:height, :width]


def hide_blocks(
    items: list[dict[str, Any]], settings: ContinuitySettings
) -> tuple[list[dict[str, Any]], Tensor]:
    """The inputs with blocks set to their image's mean, and the B×H×W mask of those."""
    shown, masks = [], []
    for item in items:
        image = item["image"]
        mask = hidden_pixels(image.shape[1], image.shape[2], settings.block, settings.hidden_share)
        masks.append(mask.to(image.device, non_blocking=True))
        mean = image.float().mean((1, 2), keepdim=True).to(image.dtype)
        shown.append(item | {"image": torch.where(masks[-1], mean, image)})
    return shown, stack_padded(masks, 0)


@contextmanager
def running_statistics_held(model: nn.Module) -> Iterator[None]:
    """Batch norm predicts with its running statistics, so they must be those of whole images."""
    norms: list[Any] = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    for norm in norms:
        norm.track_running_stats = False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True
