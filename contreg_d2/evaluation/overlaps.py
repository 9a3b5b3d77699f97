"""Boxes over many images, and the pairs of them that overlap, found without comparing all with all."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy.spatial import KDTree


@dataclass(frozen=True)
class Boxes:
    """N boxes, over any number of images.

    Attributes:
        images: N indices of images.
        classes: N indices of classes.
        xywh: N×4 left, top, width and height, in pixels.
    """

    images: np.ndarray
    classes: np.ndarray
    xywh: np.ndarray

    @classmethod
    def stack(cls, corners: Sequence[np.ndarray], classes: Sequence[np.ndarray]) -> "Boxes":
        """From each image's M×4 corners (x0, y0, x1, y1) and M class indices."""
        joined = np.concatenate([np.empty((0, 4)), *corners])
        return cls(
            np.repeat(np.arange(len(corners)), [len(own) for own in corners]),
            np.concatenate([np.empty(0, int), *classes]),
            np.hstack([joined[:, :2], joined[:, 2:] - joined[:, :2]]),
        )

    def __getitem__(self, chosen: np.ndarray) -> "Boxes":
        return Boxes(self.images[chosen], self.classes[chosen], self.xywh[chosen])

    @property
    def areas(self) -> np.ndarray:
        """N areas, in square pixels."""
        return self.xywh[:, 2] * self.xywh[:, 3]

    @property
    def centres(self) -> np.ndarray:
        """N×2 centres (x, y)."""
        return self.xywh[:, :2] + self.xywh[:, 2:] / 2

    @property
    def corners(self) -> np.ndarray:
        """N×4 corners (x0, y0, x1, y1)."""
        return np.hstack([self.xywh[:, :2], self.xywh[:, :2] + self.xywh[:, 2:]])


def centred_in(inner: Boxes, outer: Boxes, zoom: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """Indices into `inner` and `outer` of the pairs whose inner centre lies in the outer box.

    A box with half of its area inside another has its centre there, so no pair of IoU 0.5 is left out.
    The outer boxes count as `zoom` times as wide and high.
    """
    halves, centres = zoom * outer.xywh[:, 2:].clip(0) / 2 + 1e-3, inner.centres
    # A tree searches squares. Boxes of one shape are squeezed to squares, or a scratch would reach too far.
    shapes = 16 ** np.round(np.log2(halves[:, 0] / halves[:, 1]) / 4)
    pairs = [np.empty((2, 0), int)]
    for shape in np.unique(shapes) if len(centres) else ():
        own = np.flatnonzero(shapes == shape)
        reach = (halves[own] / [shape, 1]).max(1)
        # Images lie along a third axis, too far apart for any box to reach from one to the next.
        spacing = 2 * reach.max()
        tree = KDTree(np.column_stack([centres / [shape, 1], inner.images * spacing]), balanced_tree=False)
        probes = np.column_stack([outer.centres[own] / [shape, 1], outer.images[own] * spacing])
        near = tree.query_ball_point(probes, reach, p=np.inf)
        pairs.append(np.array([np.fromiter(chain.from_iterable(near), int), own.repeat([*map(len, near)])]))
    points, boxes = np.hstack(pairs)
    inside = (abs(centres[points] - outer.centres[boxes]) <= halves[boxes]).all(1)
    return points[inside], boxes[inside]


def nearby(first: Boxes, second: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """Indices into `first` and `second` of the pairs that overlap, and of some others, some of them twice.

    Only boxes that cross, far from each other's centres, are left out.
    """
    (a, b), (d, c) = centred_in(first, second, zoom=2), centred_in(second, first, zoom=2)
    return np.append(a, c), np.append(b, d)


def intersections(first: Boxes, second: Boxes) -> np.ndarray:
    """The area that each of N boxes shares with its partner among N others."""
    mine, theirs = first.corners, second.corners
    return (np.minimum(mine[:, 2:], theirs[:, 2:]) - np.maximum(mine[:, :2], theirs[:, :2])).clip(0).prod(1)


def paired_iou(found: Boxes, truth: Boxes, crowd: np.ndarray | bool = False) -> np.ndarray:
    """The IoU of N pairs. With a crowd region it is, as in COCO, the share of the found box inside it."""
    shared = intersections(found, truth)
    whole = np.where(crowd, found.areas, found.areas + truth.areas - shared)
    return np.divide(shared, whole, out=np.zeros(len(shared)), where=shared > 0)
