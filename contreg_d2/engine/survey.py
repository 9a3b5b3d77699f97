"""A teacher's pass over unlabelled and known images, shared among the ranks."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.utils import comm

from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.operating_point import Matches
from contreg_d2.evaluation.splits import MatchedSplit
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.runtime.detections import Category, Detections
from contreg_d2.scoring.scorer import detect_images, detect_split, own_share

from .forecast import count_pieces

logger = logging.getLogger(__name__)

_FEWEST_BOXES = 10  # in val, for a class to get a threshold of its own


@dataclass(frozen=True)
class Surveyor:
    """A teacher, whose detections come out under the student's classes.

    Attributes:
        detector: anything that `pipeline.detect` takes.
        pipeline: the teacher's own.
        categories: the student's. The teacher has each of them, by name.
    """

    detector: Any
    pipeline: Pipeline
    categories: Sequence[Category]
    amp: bool

    def thresholds(self, val: list[ImageRecord]) -> np.ndarray | None:
        """Each class's confidence of the best F1 on `val`, or None if the teacher finds no defect there."""
        found = comm.all_gather(detect_split(self.detector, self.pipeline, val, self.amp))[0]
        matches = MatchedSplit(val, list(map(self._renamed, found)), self.categories).matches
        if not matches.any_hit:
            return None
        enough = [own.true_boxes >= _FEWEST_BOXES and own.hits.size for own in matches.classes]
        return np.array(
            [
                (Matches([own], len(val)) if alone else matches).best_f1_confidence()
                for own, alone in zip(matches.classes, enough, strict=True)
            ]
        )

    def look_at(
        self, records: Sequence[ImageRecord], count: int, seed: Sequence[int]
    ) -> dict[int, Detections]:
        """The detections in a random choice of `records`, by index, on every rank.

        Args:
            count: about how many training samples the chosen images may amount to.
        """
        chosen = []
        for index in np.random.default_rng(seed).permutation(len(records)).tolist():
            if count <= 0:
                break
            chosen.append(index)
            count -= count_pieces([records[index]], self.pipeline)

        def readable() -> Iterator[tuple[int, np.ndarray]]:
            for index in (chosen[place] for place in own_share(len(chosen), "surveying")):
                try:
                    yield index, self.pipeline.read(records[index].path)
                except UserError as error:  # one broken file among many thousands must not end the run
                    logger.warning(f"The teacher leaves out {error}")

        shares = comm.all_gather(detect_images(self.detector, self.pipeline, readable(), self.amp))
        found = {index: own for share in shares for index, own in share.items()}
        return {index: self._renamed(found[index]) for index in chosen if index in found}

    def _renamed(self, found: Detections) -> Detections:
        if list(found.categories) == list(self.categories):
            return found
        known = {category.name: label for label, category in enumerate(self.categories)}
        labels = np.array([known.get(name, -1) for name in found.names], int)
        return Detections(found.boxes, found.scores, labels, self.categories)[labels >= 0]
