import math

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from contreg_d2.modeling.ops.selection import MIN_SCORE, Suppression, select_detections
from contreg_d2.runtime.detections import Cap, select


def by_loops(boxes, scores, limit_iou, sigma):
    found = []
    for column in scores.T:
        kept = []  # each box with its highest overlap with a better one
        for index in column.argsort(descending=True):
            overlaps = [box_iou(boxes[index][None], box[None]).item() for box, _ in kept]
            if max(overlaps, default=0) <= limit_iou:
                decays = [math.exp((c**2 - o**2) / sigma) for o, (_, c) in zip(overlaps, kept, strict=True)]
                found.append(column[index].item() * min(decays, default=1))
                kept.append((boxes[index], max(overlaps, default=0)))
    return sorted((score for score in found if score > MIN_SCORE), reverse=True)


@pytest.mark.parametrize("sigma", [0, 0.25])
def test_suppression_equals_loops_over_each_class(sigma):
    torch.manual_seed(0)
    corners = 20 * torch.rand(30, 2)
    boxes, scores = torch.cat([corners, corners + 20 + 10 * torch.rand(30, 2)], 1), torch.rand(30, 2)
    found = select_detections(boxes, scores, (64, 64), Suppression(0.7, sigma), limit=100)
    assert len(found) < 60
    assert found.scores.tolist() == pytest.approx(by_loops(boxes, scores, 0.7, sigma or math.inf), rel=1e-4)


def test_box_voting_equals_a_loop_in_torch_and_in_numpy():
    torch.manual_seed(0)
    corners = 200 * torch.rand(400, 2)
    boxes, scores = torch.cat([corners, corners + 30 + 10 * torch.rand(400, 2)], 1), 0.1 + torch.rand(400, 2)
    boxes[0] = 7  # an empty box overlaps nothing, not even itself
    plain = select_detections(boxes, scores, (256, 256), Suppression(0.7, 0.25), limit=800)
    expected = []
    for box, label in zip(plain.pred_boxes.tensor, plain.pred_classes, strict=True):
        near = box_iou(box[None], boxes)[0] > 0.6
        expected.append(np.average(boxes[near], 0, scores[near, label]) if near.any() else box.numpy())
    assert np.abs(np.array(expected) - plain.pred_boxes.tensor.numpy()).max() > 1

    with torch.autocast("cpu", torch.bfloat16):
        voted = select_detections(boxes, scores, (256, 256), Suppression(0.7, 0.25, 0.6), limit=800)
    assert torch.equal(voted.scores, plain.scores)
    np.testing.assert_allclose(voted.pred_boxes.tensor, expected, atol=1e-3)
    found = select(boxes.numpy(), scores.numpy(), Cap(800), 0.7, 0.25, 0.6)
    np.testing.assert_allclose(found.boxes, expected, atol=1e-3)
