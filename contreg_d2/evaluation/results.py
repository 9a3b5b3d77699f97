"""The scores of a model, as results.json holds them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .average_precision import COCO_CAP, AveragePrecision, ClassAP
from .parts import Parts


@dataclass(frozen=True)
class OperatingPoint:
    """Misses and false alarms at the confidence that was chosen for `target_recall`, a share, on val.

    `recall` runs from 0 to 100, over all classes together.
    """

    target_recall: float
    confidence: float
    recall: float | None
    missed_per_image: float
    false_alarms_per_image: float


@dataclass(frozen=True)
class RuleScores:
    """How well the defects that a model's stored rule reports match the true boxes, at IoU 0.5.

    `precision` and `recall` run from 0 to 100, and are means over the classes that have boxes.
    """

    precision: float | None
    recall: float | None
    missed_per_image: float
    false_alarms_per_image: float


@dataclass(frozen=True)
class Unleaked:
    """A split's scores on the `images` that are left without the `leaked` ones, whose parts training saw."""

    leaked: int
    images: int
    AP: float | None
    AP50: float | None
    escape_rate: float | None
    stopped_rate: float | None
    auroc: float | None


@dataclass(frozen=True)
class SplitScores(AveragePrecision):
    """All of a model's scores on one split.

    Attributes:
        precision, recall: from 0 to 100, at IoU 0.5 and `confidence`, over the classes that have boxes.
        confidence: the one with the best F1 on val.
        max_detections: how many detections of a class counted in an image; pycocotools' `maxDets`.
        stored_rule: None for a model without a rule.
        parts: None in a results.json that was written without part rates.
        without_leaks: None unless the model trained on parts that the split shows.
    """

    precision: float | None
    recall: float | None
    confidence: float
    operating_point: OperatingPoint
    max_detections: int = COCO_CAP
    stored_rule: RuleScores | None = None
    parts: Parts | None = None
    without_leaks: Unleaked | None = None

    def metric(self, name: str) -> float | None:
        """A figure by its key in results.json, such as "AP50"."""
        return getattr(self, name)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "SplitScores":
        """From a split's entry in results.json."""
        nested = {
            "per_class": {name: ClassAP(**own) for name, own in content["per_class"].items()},
            "operating_point": OperatingPoint(**content["operating_point"]),
            "stored_rule": content.get("stored_rule") and RuleScores(**content["stored_rule"]),
            "parts": content.get("parts") and Parts.from_json(content["parts"]),
            "without_leaks": content.get("without_leaks") and Unleaked(**content["without_leaks"]),
        }
        return cls(**{**content, **nested})


Results = Mapping[str, SplitScores]  # by split


def results_to_json(results: Results) -> dict[str, Any]:
    """The content of results.json."""
    return {split: asdict(scores) for split, scores in results.items()}


def results_from_json(content: Mapping[str, Any]) -> Results:
    """From the content of results.json."""
    return {split: SplitScores.from_json(scores) for split, scores in content.items()}
