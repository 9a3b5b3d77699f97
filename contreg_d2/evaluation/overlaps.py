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


def centred_in(inner: Boxes, outer: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """Indices into `inner` and `outer` of nearby pairs: at least all with the inner centre in the outer box.

    A box with half of its area inside another has its centre there, so no pair of IoU 0.5 is left out.
    """
    if not len(inner.images) or not len(outer.images):
        return np.empty(0, int), np.empty(0, int)
    reach = outer.xywh[:, 2:].max(1).clip(0) / 2 + 1e-3
    # Images lie along a third axis, too far apart for any box to reach from one to the next.
    spacing = 2 * reach.max()
    tree = KDTree(np.column_stack([inner.centres, inner.images * spacing]))
    near = tree.query_ball_point(np.column_stack([outer.centres, outer.images * spacing]), reach, p=np.inf)
    return np.fromiter(chain.from_iterable(near), int), np.repeat(np.arange(len(near)), [*map(len, near)])


def intersections(first: Boxes, second: Boxes) -> np.ndarray:
    """The area that each of N boxes shares with its partner among N others."""
    mine, theirs = first.corners, second.corners
    return (np.minimum(mine[:, 2:], theirs[:, 2:]) - np.maximum(mine[:, :2], theirs[:, :2])).clip(0).prod(1)


def paired_iou(found: Boxes, truth: Boxes, crowd: np.ndarray | bool = False) -> np.ndarray:
    """The IoU of N pairs. With a crowd region it is, as in COCO, the share of the found box inside it."""
    shared = intersections(found, truth)
    whole = np.where(crowd, found.areas, found.areas + truth.areas - shared)
    return np.divide(shared, whole, out=np.zeros(len(shared)), where=shared > 0)
