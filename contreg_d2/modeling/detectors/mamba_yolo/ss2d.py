"""SS2D: a selective scan over a map in four directions.

The scan goes a chunk at a time, with no custom kernel and no stored state history.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torchvision.models.convnext import LayerNorm2d

DIRECTIONS = 4
STATE_SIZE = 16
# A CPU wants a chunk's states in its cache; a GPU wants few, large operations.
_CPU_CHUNK_VALUES = 2**18
_GPU_CHUNK_VALUES = 2**26
_SHORTEST_CHUNK = 16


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
        self.norm = LayerNorm2d(inner)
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


def selective_scan(
    u: Tensor, steps: Tensor, rates: Tensor, b: Tensor, c: Tensor, *, chunk_length: int | None = None
) -> Tensor:
    """yₜ[e] = Σⱼ Cₜ[j]·hₜ[j,e], where hₜ[j,e] = exp(Δₜ[e]·A[j,e])·hₜ₋₁[j,e] + Δₜ[e]·Bₜ[j]·uₜ[e] from h₀ = 0.

    Args:
        u, steps: the input and Δ, both L×batch×directions×E.
        rates: A, directions×N×E.
        b, c: L×batch×directions×N.

    Returns:
        L×batch×directions×E.
    """
    if chunk_length is None:
        budget = _CPU_CHUNK_VALUES if u.device.type == "cpu" else _GPU_CHUNK_VALUES
        chunk_length = max(_SHORTEST_CHUNK, budget // (u.shape[1] * rates.numel()))
    parts = (part.contiguous() for part in (steps * u, steps, rates, b, c))
    return _ChunkedScan.apply(*parts, chunk_length)


class _ChunkedScan(torch.autograd.Function):
    """Keeps only the state that enters each chunk; the backward pass recomputes the others from it."""

    @staticmethod
    def forward(
        ctx: Any, drive: Tensor, steps: Tensor, rates: Tensor, b: Tensor, c: Tensor, length: int
    ) -> Tensor:
        ctx.chunks = [slice(start, start + length) for start in range(0, len(drive), length)]
        entries = drive.new_zeros(len(ctx.chunks) + 1, drive.shape[1], *rates.shape)
        y = torch.empty_like(drive)
        # Allocating these anew for each chunk would cost as much as filling them.
        scratch = drive.new_empty(2, min(length, len(drive)), *entries.shape[1:])
        for index, chunk in enumerate(ctx.chunks):
            decays, states = scratch[:, : len(drive[chunk])]
            _fill(decays, states, entries[index], drive[chunk], steps[chunk], rates, b[chunk])
            y[chunk] = _sum_over_state(c[chunk], states)
            entries[index + 1] = states[-1]
        ctx.save_for_backward(drive, steps, rates, b, c, entries)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        drive, steps, rates, b, c, entries = ctx.saved_tensors
        d_y = d_y.contiguous()
        d_drive, d_steps, d_rates, d_b, d_c = (torch.zeros_like(t) for t in (drive, steps, rates, b, c))
        d_exit = torch.zeros_like(entries[0])
        scratch = drive.new_empty(3, len(drive[ctx.chunks[0]]), *entries.shape[1:])
        for index, chunk in reversed(list(enumerate(ctx.chunks))):
            decays, states, d_states = scratch[:, : len(drive[chunk])]
            _fill(decays, states, entries[index], drive[chunk], steps[chunk], rates, b[chunk])
            d_c[chunk] = _sum_over_channels(d_y[chunk], states)

            torch.mul(c[chunk].unsqueeze(-1), d_y[chunk].unsqueeze(-2), out=d_states)
            d_states[-1] += d_exit
            _accumulate_backwards(decays[1:], d_states)
            d_drive[chunk] = _sum_over_state(b[chunk], d_states)
            d_b[chunk] = _sum_over_channels(drive[chunk], d_states)

            # In place from here: first the gradient of the state before each step, then that of Δ·A.
            d_exponents = d_states.mul_(decays)
            d_exit = d_exponents[0].clone()
            d_exponents[0] *= entries[index]
            d_exponents[1:] *= states[:-1]
            d_steps[chunk] = torch.mul(d_exponents, rates, out=decays).sum(-2)
            d_rates += d_exponents.mul_(steps[chunk].unsqueeze(-2)).sum((0, 1))
        return d_drive, d_steps, d_rates, d_b, d_c, None


def _fill(
    decays: Tensor, states: Tensor, entry: Tensor, drive: Tensor, steps: Tensor, rates: Tensor, b: Tensor
) -> None:
    """Write a chunk's decays exp(Δ·A) and its states, both T×batch×directions×N×E."""
    torch.mul(steps.unsqueeze(-2), rates, out=decays).exp_()
    torch.mul(b.unsqueeze(-1), drive.unsqueeze(-2), out=states)
    states[0].addcmul_(decays[0], entry)
    _accumulate(decays[1:], states)


def _accumulate(links: Tensor, values: Tensor) -> None:
    """In place and in order, values[t + 1] += links[t]·values[t], by merging neighbours into pairs."""
    if len(values) > 1:
        values[1::2].addcmul_(links[::2], values[:-1:2])
        _accumulate(links[1:-1:2] * links[2::2], values[1::2])
        values[2::2].addcmul_(links[1::2], values[1:-1:2])


def _accumulate_backwards(links: Tensor, values: Tensor) -> None:
    """The transpose of `_accumulate`: from the end, values[t] += links[t]·values[t + 1]."""
    if len(values) > 1:
        values[1:-1:2].addcmul_(links[1::2], values[2::2])
        _accumulate_backwards(links[1:-1:2] * links[2::2], values[1::2])
        values[:-1:2].addcmul_(links[::2], values[1::2])


def _sum_over_state(weights: Tensor, states: Tensor) -> Tensor:
    return (weights.unsqueeze(-2) @ states).squeeze(-2)


def _sum_over_channels(weights: Tensor, states: Tensor) -> Tensor:
    return (weights.unsqueeze(-2) @ states.mT).squeeze(-2)
