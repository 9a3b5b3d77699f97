import pickle

import pytest
import torch
from torch import nn

from contreg_d2.continuity import AttachedRegularizer, ContinuitySettings, differencing_loss, region_weights

IMAGES = torch.randn(2, 3, 16, 24, generator=torch.Generator().manual_seed(0))
BOXES = [torch.tensor([[8.0, 0, 20, 8]]), torch.zeros(0, 4)]


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.ReLU(inplace=True), nn.Flatten())


def test_the_loss_is_that_of_the_layers_own_output_and_leaves_no_trace():
    model = network()
    continuity = AttachedRegularizer(model, {"0": 4}, ContinuitySettings(projection="none", weight=2.0))
    with continuity.recording():
        model(IMAGES)
    loss = continuity(IMAGES, BOXES)
    expected = 2 * differencing_loss(model[0](IMAGES), region_weights(BOXES, (16, 24), (8, 12), 0.3), 0.3, 1)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, model[0].weight) for value in (loss, expected)))
    assert list(continuity.parameters()) == []
    assert b"contreg_d2" not in pickle.dumps(model)


def test_mistakes_get_a_message():
    model, settings = network(), ContinuitySettings()
    with pytest.raises(ValueError, match="no layer 'conv'; its names start with 0, 1, 2"):
        AttachedRegularizer(model, {"conv": 4}, settings)
    for layers, passes, message in (
        ({"0": 8}, 1, r"B×8×h×w tensor, not \(2, 4, 8, 12\)"),
        ({"2": 384}, 1, r"not \(2, 384\)"),
        ({"0": 4}, 2, "ran twice"),
    ):
        with (
            pytest.raises(ValueError, match=message),
            AttachedRegularizer(model, layers, settings).recording(),
        ):
            for _ in range(passes):
                model(IMAGES)
    continuity = AttachedRegularizer(model, {"0": 4}, settings)
    with continuity.recording():
        model(IMAGES)
    with pytest.raises(ValueError, match="each of 2 images, not 1"):
        continuity(IMAGES, BOXES[:1])
    with pytest.raises(ValueError, match="recording"):
        continuity(IMAGES, BOXES)
