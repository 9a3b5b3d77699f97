"""What the pipeline asks of a network, and the steps on either side of a graph that gives candidates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from contreg_d2.errors import UserError

from .selection import Cap, Found, select

STRIDE = 32  # the sides of a network's input are multiples of this


class View(NamedTuple):
    """A window of an image, resized: 3×h×w uint8 `planes`, and the window's own `height` and `width`."""

    planes: np.ndarray
    height: int
    width: int


class Network(ABC):
    """Anything that finds boxes in a batch of windows."""

    @abstractmethod
    def find(self, views: Sequence[View], cap: Cap) -> list[Found]:
        """The detections of each view, in the pixels of its window."""


class CandidateNetwork(Network):
    """A network that scores a fixed set of candidate boxes, among which NumPy then selects.

    Args:
        size: inputs are padded to at least this side.
        iou, sigma, vote: how duplicates go, as in `select`.
    """

    def __init__(self, size: int, iou: float | None = None, sigma: float = 0.0, vote: float = 0.0) -> None:
        self._size, self._suppression = size, (iou, sigma, vote)

    @abstractmethod
    def candidates(self, images: np.ndarray, sizes: np.ndarray) -> Sequence[np.ndarray]:
        """B×K×4 corners and B×K×classes scores, from the two arrays of `stack_views`."""

    def find(self, views: Sequence[View], cap: Cap) -> list[Found]:
        boxes, scores = self.candidates(*stack_views(views, self._size))
        if not np.isfinite(scores).all():  # which no threshold would reach, so every part would pass
            raise UserError(
                "the model's scores are not numbers: its weights are damaged, or its training diverged"
            )
        return [
            _in_window(select(own_boxes, own_scores, cap, *self._suppression), view)
            for view, own_boxes, own_scores in zip(views, boxes, scores, strict=True)
        ]


def padded_shape(views: Sequence[View], least_side: int) -> tuple[int, ...]:
    """The height and width of the input that holds any of these views."""
    sides = (max(least_side, *(view.planes.shape[axis] for view in views)) for axis in (1, 2))
    return tuple(-(-side // STRIDE) * STRIDE for side in sides)


def stack_views(views: Sequence[View], least_side: int) -> tuple[np.ndarray, np.ndarray]:
    """B×3×H×W uint8, padded with zeros at the right and bottom, and the B×2 sizes before padding."""
    images = np.zeros((len(views), 3, *padded_shape(views, least_side)), np.uint8)
    sizes = np.array([view.planes.shape[1:] for view in views], np.int64)
    for image, view, (height, width) in zip(images, views, sizes, strict=True):
        image[:, :height, :width] = view.planes
    return images, sizes


def _in_window(found: Found, view: View) -> Found:
    """Scaled back to the window and clipped to it, without those that lay wholly in the padding."""
    extent = np.array([view.width, view.height] * 2, np.float32)
    scale = extent / np.array(view.planes.shape[:0:-1] * 2, np.float32)
    boxes = (found.boxes * scale).clip(0, extent)
    return Found(boxes, found.scores, found.labels).take((boxes[:, 2:] > boxes[:, :2]).all(1))
