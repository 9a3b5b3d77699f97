import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from contreg_d2.modeling import InputSpec
from contreg_d2.modeling.detectors.mamba_yolo import MambaYolo
from contreg_d2.modeling.detectors.mamba_yolo.network import SIZES, Block, VisionClueMerge
from contreg_d2.modeling.detectors.mamba_yolo.ss2d import SS2D, merge_sequences, selective_scan, to_sequences


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def published(size):
    with torch.device("meta"):
        return MambaYolo(size=SIZES[size], num_classes=80, input_spec=InputSpec([0] * 3, [255] * 3, 640, 300))


@pytest.mark.parametrize(("size", "total"), [("t", 6_131_688), ("b", 21_827_984), ("l", 57_631_008)])
def test_parameter_counts_are_those_of_the_release(size, total):
    assert count(published(size)) == total


def test_parameter_counts_of_a_blocks_parts():
    block = Block(64, 64)
    parts = [block.project, block.local, block.mix[1], block.gate[1], block]
    assert [count(part) for part in parts] == [4_288, 9_088, 55_808, 34_744, 104_184]


def test_scan_order():
    grid = torch.arange(1.0, 7).view(1, 1, 2, 3)
    sequences = to_sequences(grid)
    orders = ["".join(f"{value:.0f}" for value in order) for order in sequences[:, 0, :, 0].T]
    assert orders == ["123456", "142536", "654321", "635241"]
    assert torch.equal(merge_sequences(sequences, 2, 3), 4 * grid)


def test_vision_clue_merge_goes_down_before_across():
    merge = VisionClueMerge(2, 4)
    merge.project = torch.nn.Identity()
    assert merge(torch.arange(8).view(1, 2, 2, 2)).flatten().tolist() == [0, 4, 2, 6, 1, 5, 3, 7]


def test_recurrence_check_values():
    u, ones = torch.tensor([1.0, 2, 3]).view(3, 1, 1, 1), torch.ones(3, 1, 1, 16)
    y = selective_scan(u, torch.full_like(u, math.log(2)), -torch.ones(1, 16, 1), ones, ones) + u
    assert y.flatten().tolist() == pytest.approx([12.09035, 29.72589, 50.13401], abs=1e-4)


def step_by_step(u, steps, rates, b, c):
    state, outputs = 0, []
    for t in range(len(u)):
        step = steps[t][..., None, :]
        state = torch.exp(step * rates) * state + step * b[t][..., None] * u[t][..., None, :]
        outputs.append((c[t][..., None] * state).sum(-2))
    return torch.stack(outputs)


def scan_inputs(length, channels=3, state=5, largest_step=1.0):
    torch.manual_seed(0)
    u, steps = torch.randn(length, 2, 4, channels), largest_step * torch.rand(length, 2, 4, channels)
    b, c = torch.randn(2, length, 2, 4, state)
    return [part.requires_grad_() for part in (u, steps, -torch.rand(4, state, channels) - 0.01, b, c)]


@pytest.mark.parametrize(
    ("length", "chunk", "largest_step"),
    [(1, 4, 1), (37, 1, 1), (37, 8, 1), (37, 11, 0.1), (37, None, 1), (150, 64, 50)],
)
def test_scan_values_and_gradients_equal_a_float64_loop(length, chunk, largest_step):
    inputs = scan_inputs(length, largest_step=largest_step)
    doubles = [part.detach().double().requires_grad_() for part in inputs]
    y, expected = selective_scan(*inputs, chunk_length=chunk), step_by_step(*doubles)
    direction = torch.randn_like(y)
    ours = [y, *torch.autograd.grad(y, inputs, direction)]
    theirs = [expected, *torch.autograd.grad(expected, doubles, direction.double())]
    for found, reference in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            found.double(), reference, rtol=0, atol=1e-5 * reference.abs().max().item()
        )


def test_ss2d_equals_a_scan_pixel_by_pixel():
    torch.manual_seed(0)
    module, x = SS2D(20).double(), torch.randn(1, 20, 2, 3, dtype=torch.float64)
    for parameter in (module.log_rates, module.skip):
        torch.nn.init.normal_(parameter)
    inner, gate = module.expand(x)[0].split(40)
    u = F.gelu(module.local(inner))
    by_row = [(row, column) for row in range(2) for column in range(3)]
    by_column = [(row, column) for column in range(3) for row in range(2)]
    y = torch.zeros(2, 3, 40, dtype=torch.float64)
    for k, order in enumerate([by_row, by_column, by_row[::-1], by_column[::-1]]):
        state = 0
        for row, column in order:
            pixel = u[:, row, column]
            low_rank, b, c = (module.selection[k] @ pixel).split([2, 16, 16])
            step = F.softplus(module.step_weight[k] @ low_rank + module.step_bias[k])
            state = torch.exp(-step * module.log_rates[k].exp()) * state + torch.outer(b, step * pixel)
            y[row, column] += c @ state + module.skip[k] * pixel
    expected = module.reduce(F.layer_norm(y, [40]).permute(2, 0, 1) * F.gelu(gate))
    torch.testing.assert_close(module(x)[0], expected)


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.numel())
        return result


def test_scan_never_holds_the_state_history():
    inputs = scan_inputs(1600, channels=64, state=16)
    history, kept = 1600 * 2 * 4 * 16 * 64, {}

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor.numel()
        return tensor

    with LargestTensor() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        selective_scan(*inputs).sum().backward()
    # The input, the steps and their product are a sixteenth of the history each.
    assert history / 16 <= largest.values < history / 10
    assert 3 * history / 16 < sum(kept.values()) < history / 3
