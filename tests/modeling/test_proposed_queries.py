"""How fast_detr chooses its queries, averages them over flips, and matches them."""

import itertools

import pytest
import torch
from detectron2.structures import Boxes, Instances
from torchvision.ops import box_convert, box_iou

from contreg_d2.errors import UserError
from contreg_d2.modeling.detectors.detr.criterion import QualityMatcher, TermWeights
from contreg_d2.modeling.ops.boxes import PaddedTargets
from tests.modeling.shipped import small_config, small_model, take_statistics

SIZES = torch.tensor([[64, 96]])


def lively(*overrides):
    """An untrained fast_detr whose proposals differ from cell to cell, and an image with padding below."""
    detector, images = small_model("fast_detr", overrides=overrides).detector, torch.zeros(1, 3, 96, 96)
    images[..., :64, :].normal_()
    take_statistics(detector, lambda: detector.decode(images, SIZES))
    return detector.eval(), images


@pytest.mark.parametrize("axis", [2, 3])
@pytest.mark.parametrize("flips", ["on", "off"])
@torch.no_grad()
def test_only_with_flip_averaging_does_a_mirror_image_give_the_mirrored_boxes(axis, flips):
    detector, images = lively("MODEL.DETR.FLIP_AVERAGING", flips)
    for layer in (detector.decoder.classifier, detector.decoder.regressor[-1]):  # they start at 0
        layer.weight.normal_(std=0.2)
    mirror = images.clone()
    mirror[..., :64, :] = images[..., :64, :].flip(axis)
    (boxes, scores), (theirs, their_scores) = (detector.candidates(each, SIZES) for each in (images, mirror))
    start = 3 - axis
    theirs[..., [start, start + 2]] = SIZES[0, axis - 2] - theirs[..., [start + 2, start]]
    alike = torch.allclose(theirs, boxes, atol=0.01), torch.allclose(their_scores, scores, 1e-3, 0)
    assert alike == (flips == "on",) * 2


@torch.no_grad()
def test_a_query_starts_from_the_vote_of_the_proposals_that_overlap_it():
    keys = "MODEL.DETR.NUM_QUERIES", 40  # so that every cell is in the pool
    plain, images = lively(*keys, "MODEL.DETR.VOTE_IOU", 0.0)
    voting, _ = lively(*keys, "MODEL.DETR.VOTE_IOU", 0.3)
    cells = plain.decode(images, SIZES).proposals
    weights = cells.logits[0].sigmoid().amax(1) * (cells.anchors[:, 1] < 64)
    # An untrained decoder corrects nothing.
    unvoted, expected = plain.candidates(images, SIZES)[0][0], []
    for box in unvoted:
        near = weights * (box_iou(box[None], cells.boxes[0])[0] > 0.3)
        expected.append(near @ cells.boxes[0] / near.sum())
    assert (torch.stack(expected) - unvoted).abs().max() > 1
    torch.testing.assert_close(
        voting.candidates(images, SIZES)[0][0], torch.stack(expected), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("power", [2.0, 4.0])
@torch.no_grad()
def test_a_proposal_loses_score_by_a_power_of_its_overlap_with_a_better_one(power):
    detector, images = lively("MODEL.DETR.NUM_QUERIES", 200, "MODEL.DETR.DUPLICATE_POWER", power)
    cells = detector.decode(images, SIZES).proposals
    inside = cells.anchors[:, 1] < 64
    scores, order = cells.logits[0, inside].sigmoid().amax(1).sort(descending=True)
    costs = (1.25 * (2 * box_iou(*[cells.boxes[0, inside][order]] * 2)) ** power).tolist()
    # A better box counts less by as much as it is a duplicate itself.
    own = [max(costs[i][:i], default=0) for i in range(len(costs))]
    decays = torch.tensor(
        [min([0, *(own[j] - costs[j][i] for j in range(i))]) for i in range(len(costs))]
    ).exp()
    assert decays.min() < 0.3
    found = detector.candidates(images, SIZES)[1][0, :20].amax(1)
    torch.testing.assert_close(found, (scores * decays).topk(20).values, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("training", "expected"), [(True, 2.0), (False, 1.5)])
@torch.no_grad()
def test_the_proposals_share_in_a_logit_applies_only_in_prediction(training, expected):
    detector, images = lively("MODEL.DETR.PROPOSAL_SHARE", 0.25)
    detector.decoder.training = training
    before = detector.decode(images, SIZES).logits
    detector.decoder.classifier.bias += 2
    torch.testing.assert_close(detector.decode(images, SIZES).logits, before + expected)


def test_learned_queries_refuse_flip_averaging():
    with pytest.raises(UserError, match=r"MODEL\.DETR\.FLIP_AVERAGING"):
        small_config("detr", overrides=["MODEL.DETR.FLIP_AVERAGING", "on"])


def match(scores, corners, true, classes):
    """The query of each true box."""
    truth = PaddedTargets.of([Instances((1, 1), gt_boxes=Boxes(true), gt_classes=classes)])
    boxes = box_convert(corners, "xyxy", "cxcywh")
    *_, queries, objects = QualityMatcher(weights=TermWeights(2, 5, 2))(
        scores[None, None], boxes[None, None], truth
    )
    return tuple(queries[objects.argsort()].tolist())


@pytest.mark.parametrize("seed", range(5))
def test_quality_matching_gives_the_highest_sum_of_score_times_iou(seed):
    torch.manual_seed(seed)
    corners, true = (box_convert(0.3 + 0.4 * torch.rand(n, 4), "cxcywh", "xyxy") for n in (6, 3))
    scores, classes = torch.rand(6, 4), torch.randint(4, (3,))
    quality = scores[:, classes] * box_iou(corners, true)
    best = max(itertools.permutations(range(6), 3), key=lambda queries: quality[queries, range(3)].sum())
    assert match(scores, corners, true, classes) == best


def test_a_box_that_no_query_touches_takes_the_nearest():
    corners = torch.tensor([[0.8, 0.8, 0.9, 0.9], [0.2, 0.2, 0.3, 0.3], [0.5, 0.5, 0.6, 0.6]])
    assert match(torch.full((3, 1), 0.5), corners, torch.tensor([[0, 0, 0.1, 0.1]]), torch.tensor([0])) == (
        1,
    )
