"""This project's scoring as a Detectron2 evaluator."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.evaluation import DatasetEvaluator

from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.runtime.detections import Detections

from .average_precision import COCO_CAP
from .coco_files import write_coco
from .operating_point import Matches
from .splits import MatchedSplit


class SplitEvaluator(DatasetEvaluator):
    """Scores any detector's boxes on one split, in one process, and leaves the two COCO files in `folder`.

    Args:
        categories: what the classes of the records and of the detections index.
        max_detections: how many detections of a class count in an image, if that is more than 100.
    """

    def __init__(
        self, records: list[ImageRecord], categories: list[Category], folder: Path, max_detections: int
    ) -> None:
        self._records, self._categories, self._folder = records, categories, folder
        self._cap = max(COCO_CAP, max_detections)
        self.reset()

    def reset(self) -> None:
        """Forget all detections."""
        nothing = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, int), self._categories)
        self._found = {record.id: nothing for record in self._records}

    def add(self, record: ImageRecord, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> None:
        """Take an image's detections: N×4 pixel corners, N scores and N class indices."""
        self._keep(record.id, boxes, scores, labels)

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        """Take a batch of a Detectron2 model's inputs, each with its `image_id`, and outputs."""
        for image, output in zip(inputs, outputs, strict=True):
            found = output["instances"].to("cpu")
            fields = (found.pred_boxes.tensor, found.scores, found.pred_classes)
            self._keep(image["image_id"], *(field.numpy() for field in fields))

    def score(self) -> tuple[dict[str, Any], Matches]:
        """The fields of `AveragePrecision`, and the matches at IoU 0.5."""
        found = [self._found[record.id] for record in self._records]
        matched = MatchedSplit(self._records, found, self._categories, self._cap)
        write_coco(matched.records, matched.found, self._categories, self._folder)
        return asdict(matched.average_precision), matched.matches

    def evaluate(self) -> dict[str, Any]:
        """The figures of `score`, under "bbox" as Detectron2's evaluators give them."""
        return {"bbox": self.score()[0]}

    def _keep(self, image: int | str, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> None:
        self._found[image] = Detections(boxes.astype(float), scores.astype(float), labels, self._categories)
