"""The labels that are most likely wrong or missing, by how firmly a model's detections contradict them."""

from collections.abc import Sequence

import numpy as np

from .examples import Example, Mark, strongest_partners
from .matching import UNMATCHED, Matcher
from .overlaps import centred_in, intersections, nearby, paired_iou
from .parts import Prediction

WRONG_CLASS, WRONG_BOX, MISSING = "wrong class", "wrong box", "missing label"

_SAME_PLACE = (0.3, 0.6)  # between these IoUs, a detection comes to count fully as being of a label's place
_TOUCHING_IOU = 0.05
_COVERED = 0.3  # with this share of a detection or of a label in the other, no label is missing
# Models often disagree with sound labels on where a defect ends, and seldom on its class. So a dispute on
# the class weighs the root of its score, and any other this share of it. Chosen on spoilt validation labels.
_PLACE_WEIGHT = 0.5
_LEAST_WEIGHT = 0.05


def suspect_labels(predictions: Sequence[Prediction], class_names: Sequence[str]) -> list[Example]:
    """The suspects in these images, the likeliest first. The records' classes index `class_names`."""
    matcher = Matcher.of([p.record for p in predictions], [p.found for p in predictions])
    found, truth, scores = matcher.found, matcher.truth, matcher.scores
    free = matcher.match() == UNMATCHED
    detections, boxes = nearby(found, truth)
    ious, same = (
        paired_iou(found[detections], truth[boxes]),
        found.classes[detections] == truth.classes[boxes],
    )

    in_place = scores[detections] * np.interp(ious, _SAME_PLACE, (0, 1))
    support = _largest(boxes, in_place * same, len(truth.images))[boxes]
    other_class = in_place * ~same
    other_place = scores[detections] * same * (ious > _TOUCHING_IOU) * (ious < 0.5)

    def unopposed(evidence: np.ndarray) -> np.ndarray:
        """Near 1 only where `evidence` far outweighs the detections that agree with the label."""
        return (evidence / (evidence + support + 1e-9)) ** 4

    weights = np.maximum(
        np.sqrt(other_class) * unopposed(other_class), _PLACE_WEIGHT * other_place * unopposed(other_place)
    )
    # A model cannot speak for a class that it does not know.
    known = len(predictions[0].found.categories) if predictions else 0
    disputed = (
        (weights >= _LEAST_WEIGHT) & free[detections] & (~matcher.crowd & (truth.classes < known))[boxes]
    )
    suspects = [
        Example(
            int(truth.images[box]),
            WRONG_BOX if same[pair] else WRONG_CLASS,
            float(weights[pair]),
            Mark.of(truth, box, class_names),
            Mark.of(found, detections[pair], class_names, scores),
        )
        for box, pair in strongest_partners(
            boxes[disputed], np.flatnonzero(disputed), weights[disputed]
        ).items()
    ]

    smaller = np.minimum(found.areas[detections], truth.areas[boxes]).clip(1e-9)
    covered = _largest(detections, intersections(found[detections], truth[boxes]) / smaller, len(scores))
    unlabelled = _PLACE_WEIGHT * scores * free * (1 - covered / _COVERED)
    for index in _one_per_place(matcher, np.flatnonzero(unlabelled >= _LEAST_WEIGHT)):
        mark = Mark.of(found, index, class_names, scores)
        suspects.append(Example(int(found.images[index]), MISSING, float(unlabelled[index]), None, mark))
    return sorted(suspects, key=lambda suspect: -suspect.weight)


def _largest(owners: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    largest = np.zeros(count)
    np.maximum.at(largest, owners, values)
    return largest


def _one_per_place(matcher: Matcher, chosen: np.ndarray) -> list[int]:
    """The `chosen` detections, less those that lie mostly inside a surer one of them."""
    boxes, turns = matcher.found[chosen], np.argsort(matcher.ranking)[chosen]
    inner, outer = centred_in(boxes, boxes)
    hidden = (turns[outer] < turns[inner]) & (paired_iou(boxes[inner], boxes[outer], crowd=True) >= 0.5)
    return np.delete(chosen, inner[hidden]).tolist()
