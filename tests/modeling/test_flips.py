import pytest
import torch

from contreg_d2.modeling.wrapper import recording, teacher_maps
from tests.modeling.shipped import image_with, small_model


def by_views(detector, image, height, width, views):
    """One image's finest level, as rows × columns of corners and scores. Its top left corner is flipped."""
    boxes, scores = [], []
    for axes in views:
        view = image.clone()
        view[:, :height, :width] = image[:, :height, :width].flip([axis + 1 for axis in axes])
        found = detector.candidates(view[None], torch.tensor([[height, width]]))
        own = [each[0, :144].view(12, 12, -1)[: height // 8, : width // 8].flip(axes) for each in found]
        if 0 in axes:
            own[0][..., [1, 3]] = height - own[0][..., [3, 1]]
        if 1 in axes:
            own[0][..., [0, 2]] = width - own[0][..., [2, 0]]
        boxes.append(own[0] * own[1].amax(2, keepdim=True))
        scores.append(own[1])
    return sum(boxes) / sum(own.amax(2, keepdim=True) for own in scores), sum(scores) / len(views)


@pytest.mark.parametrize(("vertical", "views"), [(0.0, [[], [1]]), (0.5, [[], [1], [0], [0, 1]])])
@torch.no_grad()
def test_flip_averaging_flips_each_image_but_not_its_padding(vertical, views):
    torch.manual_seed(0)
    keys = ["MODEL.DENSE.FLIP_AVERAGING", True, "INPUT.AUGMENT.VERTICAL_FLIP", vertical]
    detector = small_model("dense", overrides=keys).detector
    images, spans = torch.zeros(2, 3, 96, 96), [(64, 96), (96, 32)]
    for image, (height, width) in zip(images, spans, strict=True):
        image[:, :height, :width].normal_()
    # With the statistics of these images, an untrained network's outputs differ from cell to cell.
    torch.optim.swa_utils.update_bn([images], torch.nn.Sequential(detector.backbone))
    averaged = detector.eval().candidates(images, torch.tensor([[60, 96], [96, 20]]))
    detector.views = ()
    for index, (height, width) in enumerate(spans):
        for actual, expected in zip(
            averaged, by_views(detector, images[index], height, width, views), strict=True
        ):
            finest = actual[index, :144].view(12, 12, -1)[: height // 8, : width // 8]
            torch.testing.assert_close(finest, expected, rtol=1e-4, atol=1e-3 * expected.std().item())


def test_the_maps_that_a_teacher_or_a_figure_takes_are_of_the_unflipped_image():
    detector = small_model("dense", overrides=["MODEL.DENSE.FLIP_AVERAGING", "on"]).detector.eval()
    inputs = [image_with([(6, 16, 30, 28)], [0])]
    with torch.no_grad(), recording(detector.feature_maps()) as drawn:
        detector(inputs)
    taught = teacher_maps(detector, ["p3", "p4"], inputs)
    detector.views = ()
    with torch.no_grad(), recording(detector.feature_maps()) as plain:
        detector(inputs)
    for name in ("p3", "p4"):
        assert torch.equal(drawn[name], plain[name]) and torch.equal(taught[name], plain[name])
