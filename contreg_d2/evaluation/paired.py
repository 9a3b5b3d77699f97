"""The difference between two models on the same images, with an interval over those images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.stats import norm

from contreg_d2.runtime.acceptance import Outcome

from .bootstrap import METRIC_IOUS, draw_images, percentile_interval, resampled_ap
from .matching import Matcher
from .splits import JudgedSplit, MatchedSplit, keep_boxes


@dataclass(frozen=True)
class Difference:
    """One figure of models A and B, from 0 to 100, and B's less A's with its 95 % interval."""

    a: float
    b: float
    difference: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Evaluated:
    """One or two models, scored on the folder `data`.

    Attributes:
        folder: where the files went.
        models: each model's file, with the folder of its scores.
        differences: for two models, by split and then by figure.
        cautions: reasons to trust the figures less.
    """

    data: Path
    folder: Path
    models: list[tuple[Path, Path]]
    differences: dict[str, dict[str, Difference]]
    cautions: list[str]


def ap_differences(a: MatchedSplit, b: MatchedSplit, groups: np.ndarray) -> dict[str, Difference]:
    """AP50 and AP on the classes that both models know, by a bootstrap over the images' `groups`."""
    shared = set(a.class_names) & set(b.class_names)
    matchers = []
    for split in (a, b):
        counted = np.array([name in shared for name in split.class_names])
        matchers.append(Matcher.of([keep_boxes(r, counted[r.classes]) for r in split.records], split.found))
    if matchers[0].crowd.all():
        return {}
    draws = np.column_stack([np.ones(len(groups)), draw_images(groups, seed=0)])
    differences = {}
    for metric in METRIC_IOUS:
        first, second = (resampled_ap(matcher, draws, metric) for matcher in matchers)
        a_value, b_value = float(first[0]), float(second[0])
        differences[metric] = Difference(
            a_value, b_value, b_value - a_value, percentile_interval((second - first)[1:])
        )
    return differences


def rate_differences(a: JudgedSplit, b: JudgedSplit) -> dict[str, Difference]:
    """The escape rate and the reject rate, of those that the split has images for."""
    defective = np.array([prediction.defective for prediction in a.predictions], bool)
    differences = {}
    for name, chosen, error in (
        ("escape_rate", defective, Outcome.PASS),
        ("reject_rate", ~defective, Outcome.FAIL),
    ):
        if chosen.any():
            first, second = (np.array([v.outcome is error for v in s.verdicts])[chosen] for s in (a, b))
            differences[name] = paired_rates(first, second, len(np.unique(a.groups[chosen])))
    return differences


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
