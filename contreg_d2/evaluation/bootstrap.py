"""AP on test sets drawn with replacement from the real one. Matches stay within an image, so they hold."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np
from scipy.sparse import coo_array

from contreg_d2.data.dataset.groups import compile_pattern, find_duplicates
from contreg_d2.data.findings import Findings
from contreg_d2.errors import UserError

from .matching import IOU_THRESHOLDS, RECALL_LEVELS, Matcher

RESAMPLES = 1000
_BLOCK = 25  # resamples at a time, so that the tables stay small however many the boxes
METRIC_IOUS: dict[str, Sequence[float]] = {"AP50": [0.5], "AP": IOU_THRESHOLDS.tolist()}


def image_groups(names: Sequence[str], pattern: str) -> np.ndarray:
    """A group number for each image. Pictures of the same thing are no independent evidence."""
    keys: dict[str, Hashable] = {name: name for name in names}
    with suppress(UserError):  # the pattern may match no image of this split
        own = {name: name.encode() for name in names}
        for alike in find_duplicates(own, compile_pattern(pattern), Findings()).values():
            keys.update(alike)
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.values()))}
    return np.array([numbers[keys[name]] for name in names], int)


def draw_images(groups: np.ndarray, seed: int) -> np.ndarray:
    """images × RESAMPLES: how often each image is drawn, when whole groups are."""
    count = groups.max() + 1
    draws = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return draws.T[groups].astype(float, order="C")


def resampled_ap(matcher: Matcher, draws: np.ndarray, metric: str) -> np.ndarray:
    """COCO's AP50 or AP, from 0 to 100, for each column of `draws`. NaN where no box was drawn."""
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
