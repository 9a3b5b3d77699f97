import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from contreg_d2.continuity import ContinuityRegularizer, ContinuitySettings, differencing_loss
from contreg_d2.continuity.methods.multi_continuity import MaskedPredictor
from tests.continuity import reference

SIZE = (48, 64)
STRIDES = {"fine": 8, "coarse": 16}
CHANNELS = {"fine": 5, "coarse": 7}
BOXES = [[(3, 5, 30, 22), (20, 10, 50, 41)], []]
COEFFICIENTS = {"first": 0.3, "second": 1.5, "1d": 0.02, "2d": 0.06}


def inputs():
    torch.manual_seed(0)
    maps = {
        name: torch.randn(2, CHANNELS[name], SIZE[0] // stride, SIZE[1] // stride, requires_grad=True)
        for name, stride in STRIDES.items()
    }
    return maps, torch.rand(2, 3, *SIZE), [torch.tensor(boxes).view(-1, 4) for boxes in BOXES]


def build(**settings):
    torch.manual_seed(1)
    base = {"dim": 4, "weight": 3.0, "alpha1": 0.3, "alpha2": 1.5, "beta1": 0.02, "beta2": 0.06}
    return ContinuityRegularizer(CHANNELS, ContinuitySettings(**base | settings), strides=STRIDES)


def slow_losses(regularizer, maps):
    settings, losses = regularizer.settings, {}
    for index, name in enumerate(maps):
        for z, boxes in zip(regularizer.projections[index](maps[name]), BOXES, strict=True):
            if settings.normalize:
                variance, mean = torch.var_mean(z, (1, 2), correction=0, keepdim=True)
                z = (z - mean) / (variance + 1e-6).sqrt()
            weights = reference.painted_weights(boxes, SIZE, STRIDES[name], settings.gamma)
            if settings.method == "mc":
                terms = reference.multi_continuity(
                    regularizer.predictors[index], z, weights, settings.discrepancy
                )
            elif settings.method == "diff":
                differencing = reference.axial_differencing if settings.both_axes else reference.differencing
                terms = differencing(z, weights, settings.discrepancy)
            elif settings.method == "tv":
                terms = reference.total_variation(z, settings.discrepancy)
            else:
                terms = reference.laplacian(z)
            for term, value in terms.items():
                key = f"loss_continuity_{term}"
                losses[key] = losses.get(key, 0) + settings.weight * COEFFICIENTS.get(term, 1) * value / len(
                    BOXES
                )
    return losses


VARIANTS = [
    *({"method": m, "discrepancy": d} for m in ("mc", "diff", "tv") for d in ("l1", "cosine")),
    {"method": "laplacian"},
    {"method": "diff", "both_axes": True},
    {"method": "diff", "normalize": True, "projection": "frozen"},
    {"method": "mc", "normalize": True, "projection": "none", "kernel_1d": 3, "kernel_2d": 5},
]


def test_check_values():
    z = torch.tensor([[[[0.0, 1, 3], [6, 6, 2]], [[1, 1, 1], [0, 2, 4]]]])
    weights = torch.tensor([[[1, 0.3, 0.65], [1, 1, 1]]])
    found = [differencing_loss(z, weights, *alphas).item() for alphas in ((1, 0), (0, 1), (0.3, 1))]
    assert found == pytest.approx([1.721519, 1.966101, 2.482557], abs=2e-6)


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_values_and_gradients_equal_the_loops(settings):
    regularizer, (maps, images, boxes) = build(**settings), inputs()
    found, expected = regularizer(maps, images, boxes), slow_losses(regularizer, maps)
    torch.testing.assert_close(found, expected)
    leaves = [*maps.values(), *(p for p in regularizer.parameters() if p.requires_grad)]
    torch.testing.assert_close(
        *(torch.autograd.grad(sum(terms.values()), leaves) for terms in (found, expected))
    )


@pytest.mark.parametrize(
    "settings",
    [*VARIANTS, {"variance_floor": 2.0, "border_discount": 0.5, "edge_discount": 1.0, "vicreg_weight": 1.0}],
    ids=str,
)
def test_padding_changes_no_loss_and_gets_no_gradient(settings):
    regularizer, (maps, images, boxes) = build(**settings), inputs()
    images[..., 20:] += 5
    padded = {n: F.pad(maps[n].detach(), (0, 32 // s, 0, 16 // s), value=99.0) for n, s in STRIDES.items()}
    valid = F.pad(torch.ones(2, *SIZE, dtype=torch.bool), (0, 32, 0, 16))
    padded["fine"].requires_grad_()
    found = regularizer(padded, F.pad(images, (0, 32, 0, 16), value=99.0), boxes, valid=valid)
    torch.testing.assert_close(found, regularizer(maps, images, boxes))
    sum(found.values()).backward()
    assert padded["fine"].grad[..., :6, :8].any()
    assert not padded["fine"].grad[..., 6:, :].any() and not padded["fine"].grad[..., 8:].any()


@pytest.mark.parametrize("kernel", [(1, 5), (3, 3)])
def test_a_predictor_cannot_learn_to_see_its_centre(kernel):
    torch.manual_seed(0)
    predictor = MaskedPredictor(3, kernel)
    optimizer = torch.optim.AdamW(predictor.parameters(), lr=0.1)
    for _ in range(20):
        z = torch.randn(4, 3, 5, 5)
        optimizer.zero_grad()
        F.l1_loss(predictor(z), z).backward()
        optimizer.step()
    influence = torch.autograd.functional.jacobian(predictor, z[:1])[0, :, 2, 2, 0].abs().sum((0, 1))
    assert influence[2, 2] == 0
    assert influence.count_nonzero() == kernel[0] * kernel[1] - 1


def test_a_stopped_gradient_leaves_only_that_through_the_context():
    maps, images, boxes = inputs()
    for stopped in (False, True):
        regularizer = build(method="mc", stop_gradient=stopped)
        for predictors in regularizer.predictors:
            for predictor in predictors.children():
                torch.nn.init.zeros_(predictor.context.weight)
        [gradient] = torch.autograd.grad(sum(regularizer(maps, images, boxes).values()), maps["fine"])
        assert gradient.any() != stopped


def test_the_scale_is_the_spatial_spread_and_the_floor_pushes_it_up():
    regularizer, (maps, images, boxes) = build(projection="none", variance_floor=5.0), inputs()
    losses = regularizer(maps, images, boxes)
    spreads = {name: x.std((2, 3), correction=0).mean() for name, x in maps.items()}
    torch.testing.assert_close(regularizer.embedding_scales, spreads)
    torch.testing.assert_close(losses["loss_continuity_variance"], 3 * sum(5 - s for s in spreads.values()))


def test_the_vicreg_term_takes_the_covariance_within_images_and_leaves_the_other_terms():
    maps, images, boxes = inputs()
    maps = {name: 0.9 * x + 5 * torch.randn(2, x.shape[1], 1, 1) for name, x in maps.items()}
    expected = 0
    for x in maps.values():
        covariance = sum(torch.cov(image.flatten(1)) for image in x) / 2
        for i, row in enumerate(covariance):
            others = sum(value**2 for j, value in enumerate(row) if j != i)
            expected += (4 * max(0, 1 - (row[i] + 1e-4) ** 0.5) + others) / len(row)
    losses = build(projection="none", vicreg_weight=0.5)(maps, images, boxes)
    torch.testing.assert_close(losses.pop("loss_continuity_vicreg"), 3 * 0.5 * expected)
    torch.testing.assert_close(losses, build(projection="none")(maps, images, boxes), rtol=0, atol=0)


@pytest.mark.parametrize(("schedule", "factor"), [("ramp", 0.25), ("decay", 0.75)])
def test_schedules(schedule, factor):
    regularizer = build(schedule=schedule)
    regularizer.progress = 0.25
    torch.testing.assert_close(regularizer(*inputs()), {k: factor * v for k, v in build()(*inputs()).items()})


def test_mixed_precision_does_not_reach_the_losses():
    regularizer = build(method="mc")
    with torch.autocast("cpu", torch.bfloat16):
        found = regularizer(*inputs())
    torch.testing.assert_close(found, regularizer(*inputs()), rtol=0, atol=0)


def test_torch_is_all_that_it_imports():
    script = """
import sys, torch
before = set(sys.modules)
import contreg_d2.continuity
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {"torch"})
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["contreg_d2"]
