"""The parts of DETR's transformer. Sequences are B×length×width."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from contreg_d2.modeling.ops.attention import DotProductAttention


@dataclass(frozen=True)
class LayerShape:
    """The sizes that all layers of the transformer share."""

    width: int
    heads: int
    feedforward: int
    dropout: float


def sine_embedding(coordinates: Tensor, features: int) -> Tensor:
    """…×n coordinates from 0 to 1, to …×(n·features) interleaved sines and cosines."""
    periods = 10000 ** (torch.arange(0, features, 2, device=coordinates.device) / features)
    angles = coordinates[..., None] * (2 * math.pi) / periods
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def sine_positions(valid: Tensor, width: int) -> Tensor:
    """B×h×w bool to B×(h·w)×width. Positions are relative to each image, not to the padded batch."""
    y, x = valid.float().cumsum(1), valid.float().cumsum(2)
    coordinates = torch.stack([y / (y[:, -1:] + 1e-6), x / (x[:, :, -1:] + 1e-6)], 3)
    return sine_embedding(coordinates.flatten(1, 2), width // 2)


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers through these widths, with ReLU between them."""
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def zeroed(layer: Any) -> Any:
    """The same linear layer, set to output 0 at first."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    return layer


class Attention(nn.Module):
    """Multi-head attention with its four projections."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.shape = shape
        self.query, self.key, self.value, self.output = (_linear(shape.width, shape.width) for _ in range(4))
        self.attend = DotProductAttention(shape.dropout)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, valid: Tensor | None = None) -> Tensor:
        """`valid` is the B×keys padding mask, false on padding."""
        heads = (self.shape.heads, self.shape.width // self.shape.heads)
        q, k, v = (
            x.unflatten(2, heads).transpose(1, 2)
            for x in (self.query(queries), self.key(keys), self.value(values))
        )
        mask = None if valid is None else valid[:, None, None]
        attended = self.attend(q, k, v, mask)
        return self.output(attended.transpose(1, 2).flatten(2))


class Residual(nn.Module):
    """LayerNorm(x + dropout(block(*arguments)))."""

    def __init__(self, block: nn.Module, shape: LayerShape) -> None:
        super().__init__()
        self.block, self.dropout, self.norm = block, nn.Dropout(shape.dropout), nn.LayerNorm(shape.width)

    def forward(self, x: Tensor, *arguments: Any) -> Tensor:
        return self.norm(x + self.dropout(self.block(*arguments)))


def _feedforward(shape: LayerShape) -> Residual:
    expand, contract = _linear(shape.width, shape.feedforward), _linear(shape.feedforward, shape.width)
    return Residual(nn.Sequential(expand, nn.ReLU(), nn.Dropout(shape.dropout), contract), shape)


class EncoderLayer(nn.Module):
    """Self-attention, then a feed-forward block."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.self_attention = Residual(Attention(shape), shape)
        self.feedforward = _feedforward(shape)

    def forward(self, x: Tensor, positions: Tensor, valid: Tensor) -> Tensor:
        placed = x + positions
        x = self.self_attention(x, placed, placed, x, valid)
        return self.feedforward(x, x)


class DecoderLayer(nn.Module):
    """`cross_attention` is called with the positioned queries, followed by `memory`."""

    def __init__(self, shape: LayerShape, cross_attention: nn.Module) -> None:
        super().__init__()
        self.self_attention = Residual(Attention(shape), shape)
        self.cross_attention = Residual(cross_attention, shape)
        self.feedforward = _feedforward(shape)

    def forward(self, x: Tensor, positions: Tensor, *memory: Any) -> Tensor:
        placed = x + positions
        x = self.self_attention(x, placed, placed, x)
        x = self.cross_attention(x, x + positions, *memory)
        return self.feedforward(x, x)
