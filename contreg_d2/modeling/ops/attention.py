"""Scaled dot-product attention as a module, so that cpu_tuning.py can put another in its place."""

import torch.nn.functional as F
from torch import Tensor, nn


class DotProductAttention(nn.Module):
    """softmax(q·kᵀ / √d)·v, with the share `dropout` of the attention weights dropped in training."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """`q`, `k` and `v` are B×heads×length×d. `mask` is false for the keys to pass over."""
        return F.scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0)
