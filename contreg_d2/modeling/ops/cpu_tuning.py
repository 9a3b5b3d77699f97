"""Faster training steps for convolutional backbones, with the same parameters, names and results."""

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn


def speed_up_convolutions(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and _is_plain(layer):
            if type(layer) is nn.Conv2d:
                layer.__class__ = _SmallMapConv2d
            elif type(layer) is Conv2d and isinstance(layer.norm, FrozenBatchNorm2d) and not layer.activation:
                layer.__class__ = _FoldingConv2d


def _is_plain(layer: nn.Conv2d) -> bool:
    extras = (layer.bias, layer.groups, layer.dilation, layer.padding_mode, type(layer.padding))
    return extras == (None, 1, (1, 1), "zeros", tuple)


class _SmallMapConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return _as_product(self, x) if self.training and _is_small(self, x) else super().forward(x)


class _FoldingConv2d(Conv2d):
    """Its frozen batch norm scales the weights, which spares a step three passes over the map."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:  # for one image, scaling the weights costs more than it saves
            return super().forward(x)
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = norm.bias - norm.running_mean * scale
        if _is_small(self, x):
            y = _as_product(self, x)
            return torch.addcmul(bias[:, None, None].to(y.dtype), y, scale[:, None, None].to(y.dtype))
        return F.conv2d(x, self.weight * scale.view(-1, 1, 1, 1), bias, self.stride, self.padding)


def _is_small(layer: nn.Conv2d, x: Tensor) -> bool:
    """On a CPU, a convolution repacks its weights at each call, which a small map does not repay."""
    return x.is_cpu and x[:, 0].numel() / layer.stride[0] / layer.stride[1] < layer.out_channels


def _as_product(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """The convolution as one matrix product, of the windows that the output cells read."""
    (rows, columns), (down, across) = layer.kernel_size, layer.stride
    top, left = map(int, layer.padding)
    x = x.permute(0, 2, 3, 1)
    if top or left:
        x = F.pad(x, (0, 0, left, left, top, top))
    height, width = x.shape[1] - rows + 1, x.shape[2] - columns + 1
    shifted = [
        x[:, i : i + height : down, j : j + width : across] for i in range(rows) for j in range(columns)
    ]
    windows = torch.cat(shifted, 3) if len(shifted) > 1 else shifted[0].contiguous()
    return F.linear(windows, layer.weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)
