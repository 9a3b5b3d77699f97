"""What was found in one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Category:
    """A class under the user's own id and name. Its index in `Dataset.categories` is the model's label."""

    id: int
    name: str


@dataclass(frozen=True, eq=False)
class Detections:
    """The boxes that a model found in one image, in order of falling score.

    Attributes:
        boxes: N×4 corners (x0, y0, x1, y1), in the pixels of the whole image.
        scores: N, from 0 to 1.
        labels: N indices into `categories`.
        categories: the model's classes.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    categories: Sequence[Category]

    @classmethod
    def none(cls, categories: Sequence[Category]) -> "Detections":
        """No detections."""
        return cls(np.empty((0, 4)), np.empty(0), np.empty(0, int), categories)

    def __getitem__(self, index: np.ndarray | slice) -> "Detections":
        """Those that a slice, a mask or an array of positions picks."""
        if isinstance(index, int):
            raise TypeError("detections are picked by a slice, a mask or an array; for one, use `boxes[i]`")
        return Detections(self.boxes[index], self.scores[index], self.labels[index], self.categories)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.categories[label].name for label in self.labels]

    def above(self, threshold: float) -> "Detections":
        """Those that score at least `threshold`."""
        return self[self.scores >= threshold]

    def to_coco(self, image_id: int | str) -> list[dict[str, Any]]:
        """COCO's results for the image `image_id`, with boxes as (x, y, width, height)."""
        return [
            {
                "image_id": image_id,
                "category_id": self.categories[label].id,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "score": score,
            }
            for (x0, y0, x1, y1), score, label in zip(
                self.boxes.tolist(), self.scores.tolist(), self.labels, strict=True
            )
        ]
