"""Layers that train faster on a CPU, put in place of the plain ones when MODEL.CPU_TUNING is on.

They keep the parameters and their names. Convolutions give the same results up to rounding, and dropout draws
other masks. On a GPU and in evaluation they do what the plain layers do, apart from folding batch norm.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import Backbone
from torch import Tensor, nn

_LEVELS = 2**16  # the chance of dropping is rounded to a multiple of 1 / this


class DotProductAttention(nn.Module):
    """softmax(q·kᵀ / √d)·v, with the share `dropout` of the attention weights dropped in training.

    It is a module so that `tune_for_cpu` can put another in its place.
    """

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """`q`, `k` and `v` are B×heads×length×d. `mask` is false for the keys to pass over."""
        return F.scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0)


def tune_for_cpu(detector: nn.Module) -> None:
    """Replace, in place, the convolutions of the detector's backbones and all of its dropout."""
    for backbone in [module for module in detector.modules() if isinstance(module, Backbone)]:
        speed_up_convolutions(backbone)
    _replace(detector, _faster_dropout)


def speed_up_convolutions(network: nn.Module) -> None:
    """Replace, in place, the plain convolutions inside `network`."""
    _replace(network, _faster_convolution)


def _replace(network: nn.Module, faster: Callable[[nn.Module], nn.Module | None]) -> None:
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if (replacement := faster(layer)) is not None:
                parent.register_module(name, replacement.train(layer.training))


def _faster_dropout(layer: nn.Module) -> nn.Module | None:
    if type(layer) is nn.Dropout:
        return Dropout(layer.p)
    return _Attention(layer.dropout) if type(layer) is DotProductAttention else None


def _faster_convolution(layer: nn.Module) -> nn.Module | None:
    if not (isinstance(layer, nn.Conv2d) and _is_plain(layer)):
        return None
    shape = (layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding)
    faster: nn.Conv2d
    # On the meta device, so that no random numbers are drawn for weights that are then replaced.
    if type(layer) is nn.Conv2d:
        faster = _SmallMapConv2d(*shape, bias=False, device="meta")  # type: ignore[arg-type]
    elif type(layer) is Conv2d and isinstance(layer.norm, FrozenBatchNorm2d) and not layer.activation:
        faster = _FoldingConv2d(*shape, bias=False, device="meta", norm=layer.norm)
    else:
        return None
    faster.weight = layer.weight
    return faster


class Dropout(nn.Dropout):
    """Dropout whose masks take 16 random bits a value, which is much cheaper to draw."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and x.is_cpu and 0 < dropped < _LEVELS):
            return F.dropout(x, self.p, self.training)
        # Seeded from PyTorch's stream, so that `torch.manual_seed` still decides every mask.
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
        kept = bits.view(np.uint16)[: x.numel()].reshape(x.shape) >= dropped
        mask = np.multiply(kept, _LEVELS / (_LEVELS - dropped), dtype=np.float32)
        return x * torch.from_numpy(mask).to(x.dtype)


class _Attention(DotProductAttention):
    """PyTorch's fused kernel for CPUs has no dropout, and its fallback draws the slow masks.

    In bfloat16, that kernel also trains two to five times as slowly as plain products.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if not (self.training and q.is_cpu and (self.dropout or q.dtype == torch.bfloat16)):
            return super().forward(q, k, v, mask)
        logits = (q * q.shape[3] ** -0.5) @ k.mT
        logits = logits if mask is None else logits.masked_fill_(~mask, -math.inf)
        return Dropout(self.dropout)(logits.softmax(3)) @ v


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
