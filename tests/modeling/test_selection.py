import math

import pytest
import torch
from torchvision.ops import box_iou

from contreg_d2.modeling.ops.selection import MIN_SCORE, Suppression, select_detections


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
