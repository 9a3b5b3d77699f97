"""The "overlap" assignment. The "centre" one is held to Ultralytics' in test_yolo.py."""

import pytest
import torch
from detectron2.utils.events import EventStorage
from hypothesis import given
from hypothesis import strategies as st

from contreg_d2.modeling import DenseHead, dense_losses
from contreg_d2.modeling.heads import dense_loss as assignment_module
from contreg_d2.modeling.heads.dense_loss import _bin_targets, assign
from contreg_d2.modeling.ops.boxes import PaddedTargets
from tests.modeling.shipped import image_with, small_model
from tests.modeling.test_every_detector import best_boxes_are_right

STRIDES = [8, 16, 32]


def untrained_output(assignment="overlap", images=1):
    torch.manual_seed(0)
    head = DenseHead([8] * 3, STRIDES, 2, assignment)
    return head([torch.randn(images, 8, 128 // stride, 128 // stride) for stride in STRIDES])


def targets_of(*layouts):
    return [
        image_with(boxes, [i % 2 for i in range(len(boxes))], (128, 128))["instances"] for boxes in layouts
    ]


@st.composite
def boxes(draw):
    x, y = draw(st.integers(0, 126)), draw(st.integers(0, 126))
    sides = st.one_of(st.integers(1, 6), st.integers(1, 128))
    return x, y, min(128, x + draw(sides)), min(128, y + draw(sides))


@given(st.lists(boxes(), min_size=1, max_size=3))
def test_every_box_has_a_positive_cell_that_touches_it_at_the_first_step(layout):
    output = untrained_output()
    owners, quality = assign(output, PaddedTargets.of(targets_of(layout)))
    for index, box in enumerate(torch.tensor(layout)):
        own = (owners[0] == index) & (quality[0] > 0)
        assert quality[0, own].max() >= 0.199
        reach = output.strides[own] / 2
        assert ((output.anchors[own] + reach > box[:2]) & (output.anchors[own] - reach < box[2:])).all()


def test_the_targets_are_those_of_a_plain_loop():
    layout = [(10, 20, 110, 23), (90, 90, 94, 95)]
    output = untrained_output()
    expected = torch.zeros(len(output.anchors))
    for label, (x0, y0, x1, y1) in enumerate(layout):
        rows = []
        for cell, ((x, y), [stride]) in enumerate(
            zip(output.anchors.tolist(), output.strides.tolist(), strict=True)
        ):
            if min(x + stride / 2, x1) > max(x - stride / 2, x0) and min(y + stride / 2, y1) > max(
                y - stride / 2, y0
            ):
                a, b, c, d = output.boxes[0, cell].tolist()
                shared = max(0, min(c, x1) - max(a, x0) + 2) * max(0, min(d, y1) - max(b, y0) + 2)
                iou = shared / ((c - a + 2) * (d - b + 2) + (x1 - x0 + 2) * (y1 - y0 + 2) - shared)
                rows.append((output.logits[0, cell, label].sigmoid().item() ** 0.5 * iou**6, iou, cell))
        rows = sorted(rows, reverse=True)[:10]
        for alignment, _, cell in rows:
            expected[cell] = alignment / rows[0][0] * max(0.2, *(iou for _, iou, _ in rows))
    torch.testing.assert_close(assign(output, PaddedTargets.of(targets_of(layout)))[1][0], expected)


def test_the_bins_targets_average_to_the_distance():
    bins, distances = untrained_output().bins, torch.linspace(-0.5, 31.9, 100)
    targets = _bin_targets(distances, bins)
    torch.testing.assert_close(targets @ bins, distances)
    assert (targets > 0).sum(1).max() == 2


@pytest.mark.parametrize(("assignment", "unassigned"), [("overlap", 0), ("centre", 0.5)])
def test_a_box_of_two_pixels_gets_a_gradient_or_is_counted(assignment, unassigned):
    output = untrained_output(assignment, images=2)
    with EventStorage() as storage:
        losses = dense_losses(output, targets_of([(16, 32, 116, 34)], [(20, 20, 120, 120)]))
    [gradient] = torch.autograd.grad(losses["loss_box"], output.boxes)
    assert storage.latest()["unassigned_boxes"][0] == unassigned
    assert bool(gradient[0].any()) == (not unassigned)


def test_a_soft_label_lowers_the_score_that_its_own_box_aims_at():
    output, targets = untrained_output(images=2), targets_of(*[[(8, 8, 40, 40), (70, 60, 120, 120)]] * 2)
    expected = assign(output, PaddedTargets.of(targets))[1]
    expected[1] *= torch.where(output.anchors[:, 0] < 64, 0.25, 0.75)
    targets[1].gt_certainties = torch.tensor([0.25, 0.75])
    [gradient] = torch.autograd.grad(dense_losses(output, targets)["loss_cls"], output.logits)
    # Cross-entropy's gradient is the score less its target, times a factor that a background cell shows.
    scores = output.logits.sigmoid()
    factor = (gradient / scores)[expected == 0].median()
    torch.testing.assert_close((scores - gradient / factor).sum(2), expected)


@pytest.mark.parametrize("family", ["dense", "fast_detr"])
def test_a_thin_line_and_a_dot_are_learnt(family):
    batch = [image_with([(6, 16, 58, 19)], [0]), image_with([(39, 23, 44, 28)], [1], seed=1)]
    model = small_model(family)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # the batch is the whole data set
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.8, 0.95))
    for step in range(1, 201):
        optimizer.zero_grad()
        sum(model.train()(batch).values()).backward()
        optimizer.step()
        if step % 5 == 0 and all(found := best_boxes_are_right(model, batch)):
            break
    assert all(found)


@pytest.mark.parametrize("rule", ["centre", "overlap"])
def test_scoring_every_pair_as_a_gpu_does_changes_nothing(monkeypatch, rule):
    output = untrained_output(rule, images=3)
    truth = PaddedTargets.of(
        targets_of([(10, 20, 110, 90), (30, 30, 90, 100), (5, 5, 8, 9)], [], [(0, 0, 70, 60)])
    )
    owners, quality = assign(output, truth)
    monkeypatch.setattr(assignment_module, "_pairs_to_score", assignment_module._every_pair)
    all_owners, all_quality = assign(output, truth)
    torch.testing.assert_close(all_quality, quality)
    assert torch.equal(all_owners[quality > 0], owners[quality > 0])


def test_boxes_that_compete_for_the_same_cells_each_keep_one():
    layout = [(41, 41, 46, 46), (42, 42, 45, 45), (42, 41, 44, 47)]  # all within one cell of each level
    owners, quality = assign(untrained_output(), PaddedTargets.of(targets_of(layout)))
    assert sorted(owners[quality > 0].tolist()) == [0, 1, 2]
