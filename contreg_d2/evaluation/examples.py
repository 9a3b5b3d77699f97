"""Places that are worth a look: a model's worst misses and false alarms, and the labels that it disputes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from contreg_d2.data.dataset.groups import defective_as_a_whole
from contreg_d2.runtime.acceptance import Outcome
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.surface import UNKNOWN

from .joining import is_alone
from .matching import UNMATCHED, Boxes, Matcher, centred_in, intersections, nearby, paired_iou
from .parts import JudgedSplit, Prediction

_NEAR_IOU = 0.3
WRONG_CLASS, WRONG_BOX, MISSING = "wrong class", "wrong box", "missing label"

_SAME_PLACE = (0.3, 0.6)  # between these IoUs, a detection comes to count fully as being of a label's place
_TOUCHING_IOU = 0.05
_COVERED = 0.3  # with this share of a detection or of a label in the other, no label is missing
# Models often disagree with sound labels on where a defect ends, and seldom on its class. So a dispute on
# the class weighs the root of its score, and any other this share of it. Chosen on spoilt validation labels.
_PLACE_WEIGHT = 0.5
_LEAST_WEIGHT = 0.05


class Mark(NamedTuple):
    """A box to draw: its pixel corners (x0, y0, x1, y1), its class, and its score unless it is a label."""

    corners: list[float]
    name: str
    score: float | None = None

    @classmethod
    def of(
        cls, boxes: Boxes, index: int, class_names: Sequence[str], scores: np.ndarray | None = None
    ) -> "Mark":
        """One of `boxes`."""
        x, y, width, height = boxes.xywh[index].tolist()
        score = None if scores is None else float(scores[index])
        return cls([x, y, x + width, y + height], class_names[boxes.classes[index]], score)


@dataclass(frozen=True)
class Example:
    """One place in one image.

    Attributes:
        image: its index among the split's images.
        finding: what is the matter there, in a few words.
        weight: the higher, the more it deserves a look. It is no probability.
        label, detection: the label and the detection that this is about, where there is one.
    """

    image: int
    finding: str
    weight: float
    label: Mark | None
    detection: Mark | None

    @property
    def subject(self) -> Mark:
        """The label or, without one, the detection."""
        mark = self.label or self.detection
        assert mark is not None
        return mark


def worst_misses(judged: JudgedSplit) -> list[Example]:
    """Each image's worst missed label. Those of parts that pass come first, then those seen most faintly."""
    records = [prediction.record for prediction in judged.predictions]
    reported = Matcher.of(records, _detected(judged))
    weak = Matcher.of(records, [prediction.found for prediction in judged.predictions])
    detections, boxes = nearby(weak.found, weak.truth)
    near = paired_iou(weak.found[detections], weak.truth[boxes]) >= _NEAR_IOU
    strongest = strongest_partners(boxes[near], detections[near], weak.scores[detections[near]])
    examples = []
    whole = np.array([defective_as_a_whole(record) for record in records], bool)[weak.truth.images]
    for box in np.flatnonzero(reported.missed(reported.match()) | whole).tolist():
        image = int(weak.truth.images[box])
        outcome = judged.verdicts[image].outcome
        seen = (
            Mark.of(weak.found, strongest[box], judged.class_names, weak.scores) if box in strongest else None
        )
        weight = (outcome is Outcome.PASS) + 1 - (weak.scores[strongest[box]] if seen else 0)
        # Where no box is asked for, or none can be given, a part that is stopped is no miss.
        boxed = not (whole[box] or is_alone(judged.predictions[image : image + 1]))
        if outcome is Outcome.PASS or (boxed and outcome is not Outcome.UNREADABLE):
            finding = (
                "defective part passes" if outcome is Outcome.PASS else "missed, but the part is stopped"
            )
            examples.append(
                Example(image, finding, float(weight), Mark.of(weak.truth, box, judged.class_names), seen)
            )
    return _worst_of_each_image(examples)


def worst_false_alarms(judged: JudgedSplit) -> list[Example]:
    """Each image's surest false alarm. Those that fail a good part come first."""
    records = [prediction.record for prediction in judged.predictions]
    matcher = Matcher.of(records, _detected(judged))
    examples = []
    for index in np.flatnonzero(matcher.match() == UNMATCHED).tolist():
        image = int(matcher.found.images[index])
        good = not judged.predictions[image].defective
        finding = "good part fails" if good else "false alarm on a defective part"
        mark = Mark.of(matcher.found, index, judged.class_names, matcher.scores)
        examples.append(Example(image, finding, good + float(matcher.scores[index]), None, mark))
    for image, (prediction, verdict) in enumerate(zip(judged.predictions, judged.verdicts, strict=True)):
        if not prediction.defective and (regions := verdict.regions):
            mark = Mark(regions.boxes[0].tolist(), UNKNOWN, float(regions.scores[0]))
            examples.append(
                Example(image, "the surface model stops a good part", 1 + regions.scores[0], None, mark)
            )
    return _worst_of_each_image(examples)


def _detected(judged: JudgedSplit) -> list[Detections]:
    """Each image's defects, without those that only a surface model found."""
    if is_alone(judged.predictions):
        return [verdict.defects[:0] for verdict in judged.verdicts]
    pairs = zip(judged.verdicts, judged.predictions, strict=True)
    return [verdict.defects.among(prediction.found.categories) for verdict, prediction in pairs]


def strongest_partners(owners: np.ndarray, partners: np.ndarray, strengths: np.ndarray) -> dict[int, int]:
    """Of N pairs of indices, each owner's partner in its strongest pair."""
    order = np.argsort(strengths, kind="stable")
    return dict(zip(owners[order].tolist(), partners[order].tolist(), strict=True))


def _worst_of_each_image(examples: list[Example]) -> list[Example]:
    worst: dict[int, Example] = {}
    for example in sorted(examples, key=lambda example: -example.weight):
        worst.setdefault(example.image, example)
    return list(worst.values())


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
