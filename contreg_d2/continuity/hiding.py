"""Which pixels the student does not get to see."""

import torch
from torch import Tensor


def hidden_pixels(height: int, width: int, block: int, share: float) -> Tensor:
    """H×W bool: about `share` of the squares of side `block`, drawn with PyTorch's generator for the CPU."""
    chosen = torch.rand(-(-height // block), -(-width // block)) < share
    return chosen.repeat_interleave(block, 0).repeat_interleave(block, 1)[:height, :width]
