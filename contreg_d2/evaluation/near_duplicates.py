"""Counting pictures of the same thing once. They are no independent evidence, so intervals are too narrow."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from scipy.ndimage import gaussian_filter

NEARLY_ALL = 0.9  # with a smaller share of distinct images, an interval is noticeably too narrow
_SIDE = 32
_ALIKE = 0.6  # a correlation, which no two distinct images of NEU-DET's validation split reach
_BLOCK = 1000  # images are compared within blocks, so that the time grows in proportion to their number


def signature(pixels: np.ndarray) -> np.ndarray:
    """A unit vector of the fine pattern in an H×W×C uint8 image, which a change of exposure leaves alone."""
    step = max(1, min(pixels.shape[:2]) // (8 * _SIDE))
    grey = Image.fromarray(pixels[::step, ::step].mean(2, dtype=np.float32))
    small = np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BOX))
    detail = small - gaussian_filter(small, 1)
    # Edges that run across the picture, like a part's outline, are the same for every part.
    detail = detail - detail.mean(0) - detail.mean(1, keepdims=True) + detail.mean()
    return (detail / max(float(np.linalg.norm(detail)), 1e-3)).ravel()


def count_distinct(signatures: Sequence[np.ndarray | None], groups: np.ndarray) -> int:
    """How many images are left if those that look alike, or share a number in `groups`, count once."""
    sets = DisjointSet(groups.tolist())
    known = [index for index, own in enumerate(signatures) if own is not None]
    for start in range(0, len(known), _BLOCK):
        block = known[start : start + _BLOCK]
        vectors, numbers = np.array([signatures[index] for index in block]), groups[block]
        first_alike = (vectors @ vectors.T > _ALIKE) | np.eye(len(block), dtype=bool)
        for own, other in zip(numbers.tolist(), numbers[first_alike.argmax(1)].tolist(), strict=True):
            sets.merge(own, other)
    return sets.n_subsets
