"""SS2D: a selective scan over a map in four directions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .scan import selective_scan

DIRECTIONS = 4
STATE_SIZE = 16


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each pixel of a B×C×H×W map."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def to_sequences(x: Tensor) -> Tensor:
    """B×E×H×W to L×B×4×E: by rows, by columns, and each of those reversed."""
    rows, columns = x.permute(2, 3, 0, 1).flatten(0, 1), x.permute(3, 2, 0, 1).flatten(0, 1)
    return torch.stack([rows, columns, rows.flip(0), columns.flip(0)], dim=2)


def merge_sequences(sequences: Tensor, height: int, width: int) -> Tensor:
    """L×B×4×E to B×E×H×W: the sum of the four values that belong to each pixel."""
    rows, columns, rows_reversed, columns_reversed = sequences.unbind(2)
    by_row = (rows + rows_reversed.flip(0)).unflatten(0, (height, width))
    by_column = (columns + columns_reversed.flip(0)).unflatten(0, (width, height))
    return by_row.permute(2, 3, 0, 1) + by_column.permute(2, 3, 1, 0)


class SS2D(nn.Module):
    """The initial values are those of Mamba YOLO's release, not Mamba's usual ones."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        inner, self.rank = 2 * channels, math.ceil(channels / 16)
        self.expand = nn.Conv2d(channels, 2 * inner, 1, bias=False)
        self.local = nn.Conv2d(inner, inner, 3, padding=1, groups=inner)
        selection = torch.empty(DIRECTIONS, self.rank + 2 * STATE_SIZE, inner)
        self.selection = nn.Parameter(selection.uniform_(-(inner**-0.5), inner**-0.5))  # Wₓ
        self.step_weight = nn.Parameter(torch.randn(DIRECTIONS, inner, self.rank))
        self.step_bias = nn.Parameter(torch.randn(DIRECTIONS, inner))
        self.log_rates = nn.Parameter(torch.zeros(DIRECTIONS, STATE_SIZE, inner))  # log(−A)
        self.skip = nn.Parameter(torch.ones(DIRECTIONS, inner))  # D
        self.norm = ChannelNorm(inner)
        self.reduce = nn.Conv2d(inner, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x, gate = self.expand(x).chunk(2, dim=1)
        u = to_sequences(F.gelu(self.local(x)))
        # The state sums thousands of small terms, which half precision would lose.
        with torch.autocast(u.device.type, enabled=False):
            y = self._scan(u.to(self.skip.dtype))
        return self.reduce(self.norm(merge_sequences(y, x.shape[2], x.shape[3])) * F.gelu(gate))

    def _scan(self, u: Tensor) -> Tensor:
        selected = torch.einsum("lbke,kse->lbks", u, self.selection)
        low_rank, b, c = selected.split([self.rank, STATE_SIZE, STATE_SIZE], dim=-1)
        steps = torch.einsum("lbkr,ker->lbke", low_rank, self.step_weight)
        steps = F.softplus(steps + self.step_bias).contiguous()
        return selective_scan(u, steps, -self.log_rates.exp(), b, c).addcmul(self.skip, u)
