"""Two models on the same images: how their figures and verdicts differ, and whether the second is worse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import product
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.stats import norm

from contreg_d2.data.records import ImageRecord
from contreg_d2.runtime.acceptance import Outcome, Verdict
from contreg_d2.runtime.pipeline import Pipeline

from .matching import IOU_THRESHOLDS, RECALL_LEVELS, Matcher, label_masks
from .parts import JudgedSplit, part_numbers
from .results import MatchedSplit, keep_boxes

RESAMPLES = 1000
_BLOCK = 25  # resamples at a time, so that the tables stay small however many the boxes
METRIC_IOUS: dict[str, Sequence[float]] = {"AP50": [0.5], "AP": IOU_THRESHOLDS.tolist()}


@dataclass(frozen=True)
class Difference:
    """One figure of models A and B, from 0 to 100, and B's less A's with its 95 % interval."""

    a: float
    b: float
    difference: float
    interval: tuple[float, float]


class ChangeKind(StrEnum):
    """What it means that B's verdict is not A's, the gravest first."""

    ESCAPES = "defective, now passes"
    STOPPED = "good, now stopped"
    CAUGHT = "defective, now stopped"
    RELEASED = "good, now passes"
    OTHER = "stopped by both, in different ways"


@dataclass(frozen=True)
class Change:
    """An image on which the models' outcomes differ."""

    split: str
    record: ImageRecord
    a: Verdict
    b: Verdict

    @property
    def defective(self) -> bool:
        """Whether the image has a label."""
        return len(self.record.boxes) > 0

    @property
    def kind(self) -> ChangeKind:
        """What the change means for the line."""
        if self.b.passed:
            return ChangeKind.ESCAPES if self.defective else ChangeKind.RELEASED
        if self.a.passed:
            return ChangeKind.CAUGHT if self.defective else ChangeKind.STOPPED
        return ChangeKind.OTHER


@dataclass(frozen=True)
class Gate:
    """Whether B is shown to be no worse than A, with sentences that say why."""

    no_worse: bool
    reasons: list[str]

    @property
    def sentences(self) -> list[str]:
        """The decision, and then its reasons."""
        return ["B is no worse than A." if self.no_worse else "B should not replace A.", *self.reasons]


@dataclass(frozen=True)
class Evaluated:
    """One or two models, scored on the folder `data`.

    Attributes:
        folder: where the files went.
        models: each model's file, with the folder of its scores.
        differences: for two models, by split and then by figure.
        cautions: reasons to trust the figures less.
        changes, gate: for two models.
        pipelines: how each model reads an image.
    """

    data: Path
    folder: Path
    models: list[tuple[Path, Path]]
    differences: dict[str, dict[str, Difference]]
    cautions: list[str]
    changes: Sequence[Change] = ()
    gate: Gate | None = None
    pipelines: Sequence[Pipeline] = ()


def ap_differences(a: MatchedSplit, b: MatchedSplit) -> dict[str, Difference]:
    """AP50 and AP on the classes that both models know, by a bootstrap over the parts.

    If both give masks, their segm.AP50 and segm.AP follow.
    """
    shared, groups = set(a.class_names) & set(b.class_names), part_numbers(r.part for r in a.records)
    matchers: dict[str, list[Matcher]] = {"": [], "segm.": []}
    for split in (a, b):
        counted = np.array([name in shared for name in split.class_names])
        records = [keep_boxes(record, counted[record.classes]) for record in split.records]
        matchers[""].append(Matcher.of(records, split.found))
        if a.true_masks and b.true_masks:
            matchers["segm."].append(Matcher.of(records, split.found, [*map(label_masks, records)]))
    draws = np.column_stack([np.ones(len(groups)), draw_images(groups, seed=0)])
    differences = {}
    for (kind, pair), metric in product(matchers.items(), METRIC_IOUS):
        if not pair or pair[0].crowd.all():
            continue
        first, second = (resampled_ap(matcher, draws, metric) for matcher in pair)
        a_value, b_value = float(first[0]), float(second[0])
        differences[kind + metric] = Difference(
            a_value, b_value, b_value - a_value, percentile_interval((second - first)[1:])
        )
    return differences


def rate_differences(a: JudgedSplit, b: JudgedSplit) -> dict[str, Difference]:
    """The escape, stopped and reject rates, on the images that they cover for both models, if any."""
    differences = {}
    for name, (covered, first) in a.errors.items():
        also_covered, second = b.errors[name]
        if (chosen := covered & also_covered).any():
            differences[name] = paired_rates(first[chosen], second[chosen], a.count_parts(chosen))
    return differences


def changed_verdicts(a: Mapping[str, JudgedSplit], b: Mapping[str, JudgedSplit]) -> list[Change]:
    """Every image of these splits whose outcome differs, in the order of `ChangeKind`."""
    changes = [
        Change(split, prediction.record, first, second)
        for split, own in a.items()
        for prediction, first, second in zip(own.predictions, own.verdicts, b[split].verdicts, strict=True)
        if first.outcome is not second.outcome
    ]
    return sorted(changes, key=lambda change: [*ChangeKind].index(change.kind))


def gate(
    a: Sequence[Verdict],
    b: Sequence[Verdict],
    defective: np.ndarray,
    unseen: np.ndarray,
    max_extra_stops: float,
) -> Gate:
    """Whether B is no worse than A, by their verdicts on N images. What they cannot show counts as worse.

    Args:
        defective: N flags for the images that have a label.
        unseen: N flags for those that B did not train on. Any image counts against B, but only these for it.
        max_extra_stops: by how many points, out of 100, B's stopped rate may exceed A's.
    """
    first, second = (np.array([verdict.passed for verdict in own], bool) for own in (a, b))
    readable = np.array([verdict.outcome is not Outcome.UNREADABLE for verdict in b], bool)
    bad, good = int((defective & unseen & readable).sum()), ~defective & unseen
    new = "" if unseen.all() else " that B did not train on"
    stopped = [int((good & ~passed).sum()) for passed in (first, second)]
    stops = f"Of {good.sum()} good images{new}, B stops {stopped[1]} and A {stopped[0]}"
    reasons = []
    if escapes := int((defective & second & ~first).sum()):
        reasons.append(f"B passes {escapes} defective image{'s' * (escapes > 1)} that A stops.")
    if not bad:
        reasons.append(f"There is no readable defective image{new}, so nothing shows that B stops any.")
    if not good.any():
        reasons.append(f"There is no good image{new}, so nothing shows that B passes any. Set DATASETS.GOOD.")
    elif not second[good].any():
        reasons.append(f"{stops}: B passes none.")
    elif 100 * (stopped[1] - stopped[0]) > max_extra_stops * good.sum():
        extra = 100 * (stopped[1] - stopped[0]) / good.sum()
        reasons.append(
            f"{stops}: {extra:.1f} points more, where --max-extra-stops allows {max_extra_stops:g}."
        )
    if reasons:
        return Gate(False, reasons)
    return Gate(True, [f"Of {bad} readable defective images{new}, B passes none that A stops.", f"{stops}."])


def paired_rates(first: np.ndarray, second: np.ndarray, parts: int) -> Difference:
    """Two models' rates of error, from a flag for each of N images, which show `parts` independent parts.

    The interval is Bonett and Price's adjusted Wald interval. Unlike a bootstrap's, it does not shrink to
    nothing when the models happen to agree on every image.
    """
    only_first, only_second = (
        (parts * wrong.mean() + 1) / (parts + 2) for wrong in (first & ~second, second & ~first)
    )
    centre = only_second - only_first
    margin = norm.ppf(0.975) * np.sqrt((only_first + only_second - centre**2) / (parts + 2))
    low, high = (100 * np.clip([centre - margin, centre + margin], -1, 1)).tolist()
    a, b = 100 * float(first.mean()), 100 * float(second.mean())
    return Difference(a, b, b - a, (low, high))


def draw_images(groups: np.ndarray, seed: int) -> np.ndarray:
    """images × RESAMPLES: how often each image is drawn, when whole groups are."""
    count = groups.max() + 1
    draws = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return draws.T[groups].astype(float, order="C")


def resampled_ap(matcher: Matcher, draws: np.ndarray, metric: str) -> np.ndarray:
    """COCO's AP50 or AP, from 0 to 100, for each column of `draws`. NaN where no box was drawn.

    Matches stay within an image, so they hold for any draw.
    """
    total, count = np.zeros(draws.shape[1]), np.zeros(draws.shape[1])
    for iou in METRIC_IOUS[metric]:
        for label, (images, hits) in matcher.ranked(iou).items():
            boxes = np.bincount(matcher.images_of_boxes(label), minlength=len(draws)) @ draws
            total += _class_ap(images, hits, draws, boxes)
            count += boxes > 0
    return 100 * total / np.where(count, count, np.nan)


def _class_ap(images: np.ndarray, hits: np.ndarray, draws: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    # Precision peaks only at hits, so the false alarms between two hits can be summed in one product.
    hits_before = hits.cumsum() - hits
    relevant = hits_before < hits.sum()
    between = coo_array(
        (np.ones(relevant.sum()), (hits_before[relevant], images[relevant])), shape=(hits.sum(), len(draws))
    ).tocsr()
    values = []
    for start in range(0, draws.shape[1], _BLOCK):
        own, true_boxes = (
            np.ascontiguousarray(draws[:, start : start + _BLOCK]),
            boxes[start : start + _BLOCK],
        )
        found = own[images[hits]].cumsum(0)
        precision = found / (between @ own).cumsum(0).clip(min=1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        levels_reached = np.searchsorted(RECALL_LEVELS, found / true_boxes.clip(min=1), side="right")
        values.append((envelope * np.diff(levels_reached, axis=0, prepend=0)).sum(0) / len(RECALL_LEVELS))
    return np.concatenate(values)


def percentile_interval(resampled: np.ndarray) -> tuple[float, float]:
    """The middle 95 % of a figure's resampled values, leaving out those that are NaN."""
    low, high = np.nanquantile(resampled, [0.025, 0.975])
    return float(low), float(high)
