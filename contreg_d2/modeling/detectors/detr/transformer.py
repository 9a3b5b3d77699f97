"""The original DETR's transformer: its layers, its encoder, and the decoder of learned queries."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from contreg_d2.modeling.detector import padding_mask
from contreg_d2.modeling.heads.dense import DenseOutput
from contreg_d2.modeling.ops.cpu_tuning import DotProductAttention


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


class Encoder(nn.Module):
    """Self-attention over the cells of the map `source`, giving a B×width×h×w map."""

    def __init__(self, source: ShapeSpec, shape: LayerShape, layers: int) -> None:
        super().__init__()
        self.width, self.stride = shape.width, source.stride
        self.projection = nn.Conv2d(source.channels, shape.width, 1)
        self.layers = nn.ModuleList(EncoderLayer(shape) for _ in range(layers))

    def forward(self, features: Tensor, sizes: Tensor) -> Tensor:
        height, width = features.shape[2:]
        valid = padding_mask(sizes, height, width, self.stride)
        positions = sine_positions(valid, self.width)
        x = self.projection(features).flatten(2).transpose(1, 2)
        for layer in self.layers:
            x = layer(x, positions, valid.flatten(1))
        # Not `unflatten`, whose result ONNX export takes to have a fixed batch size.
        return x.transpose(1, 2).reshape(-1, self.width, height, width)


class Decoded(NamedTuple):
    """The predictions after each decoder layer."""

    logits: Tensor  # layers×B×Q×outputs
    boxes: Tensor  # layers×B×Q×4: centre x, centre y, width and height, as shares of each image
    proposals: DenseOutput | None = None
    masks: Tensor | None = None  # the logits of a `MaskHead`


class LearnedQueryDecoder(nn.Module):
    """From the encoded map of `stride` to `queries` boxes, each with `outputs` logits, after each layer."""

    def __init__(self, *, shape: LayerShape, layers: int, queries: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.queries = nn.Parameter(torch.randn(queries, shape.width))
        self.layers = nn.ModuleList(DecoderLayer(shape, Attention(shape)) for _ in range(layers))
        self.norm = nn.LayerNorm(shape.width)
        self.classifier = nn.Linear(shape.width, outputs)
        self.regressor = mlp(shape.width, shape.width, shape.width, 4)

    def forward(self, encoded: Tensor, sizes: Tensor) -> Decoded:
        valid = padding_mask(sizes, encoded.shape[2], encoded.shape[3], self.stride)
        memory = encoded.flatten(2).transpose(1, 2)
        keys = memory + sine_positions(valid, self.queries.shape[1])
        positions = self.queries.expand(memory.shape[0], -1, -1)
        x, states = torch.zeros_like(positions), []
        for layer in self.layers:
            x = layer(x, positions, keys, memory, valid.flatten(1))
            states.append(x)
        decoded = self.norm(torch.stack(states))
        return Decoded(self.classifier(decoded).float(), self.regressor(decoded).float().sigmoid())
