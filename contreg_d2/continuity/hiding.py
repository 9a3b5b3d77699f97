"""Which pixels the student does not get to see."""

import torch
from torch import Tensor


def hidden_pixels(height: int, width: int, boxes: Tensor, block: int, share: float) -> Tensor:
    """H×W bool: about `share` of the squares of side `block`, drawn with PyTorch's generator for the CPU.

    Squares that touch a small one of the N×4 `boxes` stay, since its label would ask for the invisible.
    """
    rows, columns = (torch.arange(0, side, block, device=boxes.device) for side in (height, width))
    chosen = (torch.rand(len(rows), len(columns)) < share).to(boxes.device, non_blocking=True)
    x0, y0, x1, y1 = boxes.T[:, :, None]
    small = torch.minimum(x1 - x0, y1 - y0) < 3 * block
    in_rows, in_columns = small & (rows < y1) & (rows + block > y0), (columns < x1) & (columns + block > x0)
    chosen &= (in_rows.float().T @ in_columns.float()) == 0
    return chosen.repeat_interleave(block, 0).repeat_interleave(block, 1)[:height, :width]
