"""Masked continuity against a cell-by-cell reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from contreg_d2.continuity import ContinuityRegularizer, ContinuitySettings
from contreg_d2.continuity.regularizer import TeacherView
from contreg_d2.modeling.masked_pass import hidden_pixels
from tests.continuity import reference

IMAGES, BOXES = torch.zeros(1, 3, 16, 20), [torch.tensor([[0.0, 0, 8, 8]])]


def parts(**settings):
    torch.manual_seed(0)
    regularizer = ContinuityRegularizer({"map": 6}, ContinuitySettings(method="masked", dim=4, **settings))
    student, teacher = (torch.randn(1, 6, 4, 5, requires_grad=True) for _ in range(2))
    return regularizer, student, TeacherView({"map": teacher}, torch.rand(1, 16, 20) < 0.3)


@pytest.mark.parametrize("discrepancy", ["l1", "cosine"])
def test_the_loss_is_the_weighted_error_at_the_hidden_cells(discrepancy):
    regularizer, student, view = parts(discrepancy=discrepancy, gamma=0.25, weight=2.0)
    z, target = regularizer.projections[0](student)[0], regularizer.target_projections[0](view.maps["map"])[0]
    target = torch.stack([(channel - channel.mean()) / channel.std(correction=0) for channel in target])
    pairs = []
    for row, column in reference.cells(z):
        hidden = view.hidden[0, 4 * row : 4 * row + 4, 4 * column : 4 * column + 4].float().mean()
        guess = reference.predict(regularizer.predictors[0].predictor, z, row, column)
        error = reference.delta(guess, target[:, row, column], discrepancy)
        pairs.append((hidden * (0.25 if row < 2 and column < 2 else 1), error))
    loss = regularizer({"map": student}, IMAGES, BOXES, teacher=view)["loss_continuity_masked"]
    torch.testing.assert_close(loss, 2 * reference.aggregate(pairs))


def test_neither_a_gradient_nor_a_vanishing_projection_can_shrink_the_target():
    regularizer, student, view = parts()
    regularizer({"map": student}, IMAGES, BOXES, teacher=view)["loss_continuity_masked"].backward()
    assert student.grad.any() and view.maps["map"].grad is None
    for parameter in regularizer.parameters():
        if parameter.requires_grad:
            parameter.data.zero_()
    faint = view._replace(maps={"map": view.maps["map"] / 10})
    assert regularizer({"map": student}, IMAGES, BOXES, teacher=faint)["loss_continuity_masked"] > 0.6


def test_it_does_not_train_without_a_teacher():
    regularizer, student, _ = parts()
    with pytest.raises(ValueError, match="needs a teacher"):
        regularizer({"map": student}, IMAGES, BOXES)


@given(st.integers(0, 100), st.integers(2, 9))
def test_whole_squares_are_hidden_in_the_wanted_share(seed, block):
    torch.manual_seed(seed)
    hidden = hidden_pixels(150, 203, block, share=0.3)
    rows, columns = (torch.arange(side) // block * block for side in (150, 203))
    assert hidden.shape == (150, 203) and torch.equal(hidden, hidden[rows][:, columns])
    assert 0.2 < hidden.float().mean() < 0.4
