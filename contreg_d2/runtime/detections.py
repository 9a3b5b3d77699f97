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
    """In order of falling score."""

    boxes: np.ndarray  # N×4 corners (x0, y0, x1, y1), in the pixels of the whole image
    scores: np.ndarray  # N, from 0 to 1
    labels: np.ndarray  # N indices into `categories`
    categories: Sequence[Category]

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        return [self.categories[label].name for label in self.labels]

    def above(self, threshold: float) -> "Detections":
        """Those that score at least `threshold`."""
        kept = self.scores >= threshold
        return Detections(self.boxes[kept], self.scores[kept], self.labels[kept], self.categories)

    def to_coco(self, image_id: int | str) -> list[dict[str, Any]]:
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
