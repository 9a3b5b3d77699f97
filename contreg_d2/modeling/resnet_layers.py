"""Faster training steps for Detectron2's ResNet, with the same parameters, names and results."""

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn


class _FoldingConv2d(Conv2d):
    """Its frozen batch norm scales the weights, which spares a step three passes over the map."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:  # for one image, scaling the weights costs more than it saves
            return super().forward(x)
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = norm.bias - norm.running_mean * scale
        cells = x[:, 0].numel() / self.stride[0] / self.stride[1]
        # On a CPU, a convolution repacks its weights at each call, which a small map does not repay.
        if x.is_cpu and cells < self.out_channels:
            y = F.linear(self._windows(x), self.weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)
            return torch.addcmul(bias[:, None, None].to(y.dtype), y, scale[:, None, None].to(y.dtype))
        return F.conv2d(x, self.weight * scale.view(-1, 1, 1, 1), bias, self.stride, self.padding)

    def _windows(self, x: Tensor) -> Tensor:
        """B×h×w×(window·channels): what each output cell reads."""
        (rows, columns), (down, across), (top, left) = self.kernel_size, self.stride, self.padding
        x = x.permute(0, 2, 3, 1)
        if top or left:
            x = F.pad(x, (0, 0, left, left, top, top))
        if (rows, columns) == (1, 1):
            return x[:, ::down, ::across].contiguous()
        return x.unfold(1, rows, down).unfold(2, columns, across).permute(0, 1, 2, 4, 5, 3).flatten(3)


def fold_frozen_norms(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is Conv2d and isinstance(layer.norm, FrozenBatchNorm2d):
            extras = (layer.bias, layer.activation, layer.groups, layer.dilation)
            if extras == (None, None, 1, (1, 1)):
                layer.__class__ = _FoldingConv2d
