"""Places in images that are worth a look: a model's worst misses and false alarms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from contreg_d2.runtime.acceptance import Outcome

from .matching import UNMATCHED, Matcher
from .overlaps import Boxes, nearby, paired_iou
from .splits import JudgedSplit

_NEAR_IOU = 0.3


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
    reported = Matcher.of(records, [verdict.defects for verdict in judged.verdicts])
    weak = Matcher.of(records, [prediction.found for prediction in judged.predictions])
    detections, boxes = nearby(weak.found, weak.truth)
    near = paired_iou(weak.found[detections], weak.truth[boxes]) >= _NEAR_IOU
    strongest = strongest_partners(boxes[near], detections[near], weak.scores[detections[near]])
    examples = []
    for box in np.flatnonzero(reported.missed(reported.match())).tolist():
        image = int(weak.truth.images[box])
        outcome = judged.verdicts[image].outcome
        seen = (
            Mark.of(weak.found, strongest[box], judged.class_names, weak.scores) if box in strongest else None
        )
        weight = (outcome is Outcome.PASS) + 1 - (weak.scores[strongest[box]] if seen else 0)
        if outcome is not Outcome.UNREADABLE:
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
    matcher = Matcher.of(records, [verdict.defects for verdict in judged.verdicts])
    examples = []
    for index in np.flatnonzero(matcher.match() == UNMATCHED).tolist():
        image = int(matcher.found.images[index])
        good = not judged.predictions[image].defective
        finding = "good part fails" if good else "false alarm on a defective part"
        mark = Mark.of(matcher.found, index, judged.class_names, matcher.scores)
        examples.append(Example(image, finding, good + float(matcher.scores[index]), None, mark))
    return _worst_of_each_image(examples)


def strongest_partners(owners: np.ndarray, partners: np.ndarray, strengths: np.ndarray) -> dict[int, int]:
    """Of N pairs of indices, each owner's partner in its strongest pair."""
    order = np.argsort(strengths, kind="stable")
    return dict(zip(owners[order].tolist(), partners[order].tolist(), strict=True))


def _worst_of_each_image(examples: list[Example]) -> list[Example]:
    worst: dict[int, Example] = {}
    for example in sorted(examples, key=lambda example: -example.weight):
        worst.setdefault(example.image, example)
    return list(worst.values())
