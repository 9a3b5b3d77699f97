"""The original decoder: learned queries that attend to the whole encoded map."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from contreg_d2.modeling.detector import padding_mask
from contreg_d2.modeling.heads.dense import DenseOutput

from .layers import Attention, DecoderLayer, LayerShape, mlp, sine_positions


class Decoded(NamedTuple):
    """The predictions after each decoder layer."""

    logits: Tensor  # layers×B×Q×outputs
    boxes: Tensor  # layers×B×Q×4: centre x, centre y, width and height, as shares of each image
    proposals: DenseOutput | None = None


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

    def forward(self, maps: Sequence[Tensor], sizes: Tensor) -> Decoded:
        encoded = maps[-1]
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
