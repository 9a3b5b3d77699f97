"""Muon against its definition by singular values, and against PyTorch's for matrices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from contreg_d2.config import load_config
from contreg_d2.engine.optimizer import Muon, build_optimizer, orthogonalised
from contreg_d2.modeling import build_model
from tests.tiny import TINY, pairs


@given(st.integers(1, 20), st.integers(1, 20))
def test_the_iterations_act_on_the_singular_values_alone(rows, columns):
    matrix = torch.randn(rows, columns, dtype=torch.float64, generator=torch.Generator().manual_seed(rows))
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalised(matrix), left * values @ right)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch 2.9")
def test_each_group_moves_as_under_pytorchs_own_optimiser():
    torch.manual_seed(0)
    kernel, bias = torch.randn(4, 6, 3, 3).to(memory_format=torch.channels_last), torch.randn(4)
    matrix, their_bias, settings = kernel.flatten(1).clone(), bias.clone(), {"lr": 0.5, "weight_decay": 0.1}
    ours = Muon(
        [{"params": [kernel], "muon": True}, {"params": [bias], "muon": False}], torch.float32, **settings
    )
    theirs = [
        torch.optim.Muon([matrix], momentum=0.9, adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW([their_bias], **settings),
    ]
    for _ in range(3):
        kernel.grad, bias.grad = torch.randn_like(kernel), torch.randn(4)
        matrix.grad, their_bias.grad = kernel.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    torch.testing.assert_close(kernel.flatten(1), matrix, atol=0.03, rtol=0)  # theirs is in bfloat16
    torch.testing.assert_close(bias, their_bias)


def test_output_layers_and_norms_stay_with_adamw():
    cfg = load_config("dense/r18_mc.yaml", pairs(TINY | {"MODEL.NUM_CLASSES": 2, "SOLVER.OPTIMIZER": "muon"}))
    model = build_model(cfg, pretrained=False)
    groups = build_optimizer(cfg, model).param_groups
    chosen = {weight.data_ptr() for group in groups if group["muon"] for weight in group["params"]}
    branch = model.detector.head.class_branches[0]
    assert [name for name, p in branch.named_parameters() if p.data_ptr() in chosen] == [
        "0.0.weight",
        "1.0.weight",
    ]
    assert not chosen & {weight.data_ptr() for weight in model.regularizer.parameters()}
