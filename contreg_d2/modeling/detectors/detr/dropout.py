"""Dropout with cheap masks. On a CPU, drawing PyTorch's own takes a tenth of DETR's training step."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16  # the chance is rounded to a multiple of 1 / this


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and x.is_cpu and 0 < dropped < _LEVELS):
            return F.dropout(x, self.p, self.training)
        # Seeded from PyTorch's stream, so that `torch.manual_seed` still decides every mask.
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
        kept = bits.view(np.uint16)[: x.numel()].reshape(x.shape) >= dropped
        mask = np.multiply(kept, _LEVELS / (_LEVELS - dropped), dtype=np.float32)
        return x * torch.from_numpy(mask).to(x.dtype)
