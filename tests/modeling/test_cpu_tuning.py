"""Layers that were rewritten for speed, against the plain ones."""

import copy
from functools import partial

import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d

from contreg_d2.modeling.detectors.detr.transformer import Attention, LayerShape
from contreg_d2.modeling.ops.cpu_tuning import Dropout, speed_up_convolutions, tune_for_cpu


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("height", [3, 30])
@pytest.mark.parametrize("layer", [torch.nn.Conv2d, partial(Conv2d, norm=FrozenBatchNorm2d(32))])
def test_a_faster_convolution_gives_the_same_map_and_gradients(layer, kernel, stride, height):
    torch.manual_seed(0)
    plain = layer(5, 32, kernel, stride, kernel // 2, bias=False).double()
    for statistic in plain.buffers():
        statistic.uniform_(0.5, 2)
    network = torch.nn.Sequential(copy.deepcopy(plain))
    speed_up_convolutions(network)
    [faster] = network
    assert type(faster) is not type(plain)
    assert faster.state_dict().keys() == plain.state_dict().keys()
    x = torch.randn(2, 5, height, 4, dtype=torch.float64, requires_grad=True)
    found, expected = (
        (layer(x), *torch.autograd.grad(layer(x).square().sum(), (x, layer.weight)))
        for layer in (faster, plain)
    )
    torch.testing.assert_close(found, expected)


def test_dropout_keeps_the_mean_and_follows_the_seed():
    dropout, ones = Dropout(0.1), torch.ones(301, 333)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9], abs=1e-4)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.004)
    assert (first + second == 0).float().mean() == pytest.approx(0.01, abs=0.002)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)
    assert torch.equal(dropout.eval()(ones), ones)


@torch.no_grad()
def test_attention_with_dropout_averages_to_the_fused_kernel():
    torch.manual_seed(0)
    attention = Attention(LayerShape(width=8, heads=2, feedforward=8, dropout=0.1))
    tune_for_cpu(attention)
    inputs = (*torch.randn(3, 1, 5, 8), torch.tensor([[True, True, True, False, False]]))
    draws = attention(*(part.expand(5000, *part.shape[1:]) for part in inputs))
    assert draws.std(0).min() > 0.02
    torch.testing.assert_close(draws.mean(0, keepdim=True), attention.eval()(*inputs), rtol=0, atol=0.02)


def test_attention_in_bfloat16_trains_as_the_fused_kernel_does():
    torch.manual_seed(0)
    plain = Attention(LayerShape(width=8, heads=2, feedforward=8, dropout=0.0))
    tune_for_cpu(tuned := copy.deepcopy(plain))
    x, valid = torch.randn(2, 5, 8, requires_grad=True), torch.tensor([[True] * 5, [True] * 3 + [False] * 2])
    with torch.autocast("cpu", torch.bfloat16):
        halved = tuned(x, x, x, valid).float()
    found, expected = (
        (y, *torch.autograd.grad(y.square().sum(), x)) for y in (halved, plain(x, x, x, valid))
    )
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03)
