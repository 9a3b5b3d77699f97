"""DETR's encoder, from a map to a map."""

from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from contreg_d2.modeling.detector import padding_mask

from .layers import EncoderLayer, LayerShape, sine_positions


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
