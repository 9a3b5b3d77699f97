import copy

import pytest
import torch
from detectron2.utils.events import EventStorage

from contreg_d2.modeling.collapse import Measurement, effective_rank
from contreg_d2.modeling.wrapper import offered_maps
from tests.modeling.shipped import FAMILIES, mixed_batch, small_model


@pytest.mark.parametrize(
    ("variances", "rank"), [([2, 2, 2, 0], 3), ([5, 0, 0, 0], 1), ([2, 1, 1, 0], 8**0.5), ([0, 0, 0, 0], 0)]
)
def test_the_effective_rank_counts_directions_and_not_channels(variances, rank):
    turn = torch.linalg.qr(torch.randn(4, 4, generator=torch.Generator().manual_seed(0)))[0]
    assert effective_rank(turn @ torch.tensor(variances).float().diag() @ turn.T) == pytest.approx(rank, 1e-4)


def test_the_ratio_is_that_of_the_two_gradients_at_each_source():
    model = small_model("fast_detr", "diff").train()
    offered, maps = offered_maps(model.detector), {}
    for name in model.regularizer.sources:
        offered[name].module.register_forward_hook(
            lambda *call, name=name: maps.update({name: offered[name].select(call[2])})
        )
    inputs = []
    model.regularizer.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    measurement = Measurement(model)
    losses = model(mixed_batch())
    own = sum(losses.pop(name) for name in list(losses) if "continuity" in name)
    for name, (_, ratio) in measurement.figures().items():
        [above] = torch.autograd.grad(own, inputs[0][name], retain_graph=True)
        [below] = torch.autograd.grad(sum(losses.values()), maps[name], retain_graph=True)
        assert ratio == pytest.approx((above.norm() / below.norm()).item(), 1e-4)


def hooks(model):
    return [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]


@pytest.mark.parametrize(
    ("family", "method", "dtype"),
    [
        *((family, "mc", None) for family in FAMILIES),
        ("dense", "masked", None),
        ("dense", "diff", torch.bfloat16),
        ("dense", "diff", torch.float16),
    ],
)
def test_measuring_gives_figures_and_changes_no_gradient(family, method, dtype):
    model = small_model(family, "diff", ["MODEL.CONTINUITY.METHOD", method]).train()
    batch = [*mixed_batch(), *(item | {"labelled": False} for item in mixed_batch() if method != "mc")]

    def gradients(model):
        torch.manual_seed(0)
        # TorchScript rounds RetinaNet's loss otherwise once it has optimised it.
        with (
            EventStorage(),
            torch.jit.optimized_execution(False),
            torch.autocast("cpu", dtype, enabled=bool(dtype)),
        ):
            losses = model(batch)
        sum(losses.values()).backward()
        return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]

    twin, measurement = copy.deepcopy(model), Measurement(model)
    measured, figures = gradients(model), measurement.figures()
    assert all(1 <= rank <= 8 and 0 < ratio < torch.inf for rank, ratio in figures.values()), figures
    assert hooks(model) == hooks(twin)
    assert all(map(torch.equal, measured, gradients(twin)))
