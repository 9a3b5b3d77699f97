"""Adds samples to each batch: those of a teacher's latest lesson, or unlabelled ones for the regulariser."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from contreg_d2.data.dataset.bare import without_labels
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.data.sampling.lessons import (
    build_lesson,
    count_defects,
    false_alarms,
    pseudo_labelled,
    softly_labelled,
)
from contreg_d2.errors import UserError
from contreg_d2.evaluation.precision import Matches
from contreg_d2.evaluation.results import MatchedSplit
from contreg_d2.inference.pipeline import Pipeline, restore_model
from contreg_d2.runs.checkpoint import load_checkpoint
from contreg_d2.runtime.detections import Category, Detections
from contreg_d2.schema.values import with_values
from contreg_d2.scoring.scorer import detect_images, detect_split, own_share

from .forecast import count_pieces
from .hooks import StatefulHook
from .loader import build_extra_loader, extra_batch_size, lesson_stream, unlabelled_stream
from .processes import share_buffers

logger = logging.getLogger(__name__)

_FEWEST_BOXES = 10  # in val, for a class to get a threshold of its own
# Predicting costs a third of training, so a survey of this share of a run's samples costs a sixth of the run.
_SURVEYED_SHARE, _FEWEST_SURVEYED = 0.5, 200
_DRIFT_RATIO = 4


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


class Teacher(StatefulHook):
    """Surveys the images at each of TEACHER.SURVEYS. What it found is stored, so a run resumes exactly.

    Args:
        labelled: the images of the training split that the run learns from.
    """

    def __init__(
        self, cfg: CfgNode, dataset: Dataset, labelled: list[ImageRecord], pipeline: Pipeline
    ) -> None:
        self._cfg, self._dataset, self._labelled, self._pipeline = cfg, dataset, labelled, pipeline
        self._unlabelled = list(dataset.unlabelled)
        if cfg.DATASETS.REST_UNLABELLED:
            used = set(labelled)
            self._unlabelled += [without_labels(r) for r in dataset.splits["train"] if r not in used]
        # A whole image with a defect is shown often enough as it is.
        known = [record for record in labelled if pipeline.tiled or not len(record.boxes)]
        self._known = [*known, *dataset.good.get("train", ())] if cfg.TEACHER.MINING else []
        self.state = {"surveys": 0, "most_per_image": 0.0, "taught": [], "alarms": []}

    def before_train(self) -> None:
        """Refuse what cannot work before any time is spent, and take up the latest lesson."""
        keys, regularised = self._cfg.TEACHER, self.trainer.wrapper.regularizer is not None
        if self._unlabelled and not (keys.SURVEYS or regularised) and self._cfg.DATASETS.UNLABELLED:
            logger.warning("Nothing learns from DATASETS.UNLABELLED: use a _teacher.yaml config.")
        if keys.SURVEYS and not (self._unlabelled or self._known):
            logger.warning("The teacher has nothing to survey: set DATASETS.UNLABELLED or DATASETS.GOOD.")
        if keys.WEIGHTS and self.state["surveys"] < len(keys.SURVEYS):
            self._stored_teacher()
        if self.state["surveys"]:
            self._teach()
        elif regularised and self._unlabelled and not keys.SURVEYS:
            stream = unlabelled_stream(self._cfg, self._unlabelled, self._pipeline)
            self.trainer.add_to_batches(
                build_extra_loader(self._cfg, stream, self.trainer.done, self.trainer.device)
            )

    def before_step(self) -> None:
        """Survey, if it is time to."""
        due = sum(share <= self.trainer.progress for share in self._cfg.TEACHER.SURVEYS)
        if due > self.state["surveys"] and (self._unlabelled or self._known):
            self.state["surveys"] = due
            with self.trainer.aside():
                self._survey(self._surveyor())
                self._teach()

    def _survey(self, surveyor: Surveyor) -> None:
        trainer, state = self.trainer, self.state
        state.update(taught=[], alarms=[])
        thresholds = surveyor.thresholds(self._dataset.splits["val"])
        if thresholds is None:
            logger.warning(
                "The teacher sees only background: it finds no defect in val, so it teaches nothing for now. "
                "Train for longer, or put TEACHER.SURVEYS later."
            )
            return
        count = max(
            round(_SURVEYED_SHARE * trainer.clock.length * extra_batch_size(self._cfg)), _FEWEST_SURVEYED
        )
        seed = (self._cfg.SEED, 2, state["surveys"])
        soft = getattr(trainer.wrapper.detector, "weighs_certainty", False)
        label = softly_labelled if soft else pseudo_labelled
        for index, found in surveyor.look_at(self._unlabelled, count, seed).items():
            record = label(self._unlabelled[index], found, thresholds)
            labels = (record.boxes, record.classes, record.crowd, record.certainties)
            state["taught"].append([index, *(None if part is None else part.tolist() for part in labels)])
        alarms = [
            (score, index, box)
            for index, found in surveyor.look_at(self._known, count // 2, seed).items()
            for own in [false_alarms(self._known[index], found, thresholds)]
            for score, box in zip(own.scores.tolist(), own.boxes.tolist(), strict=True)
        ]
        state["alarms"] = [[index, box] for _, index, box in sorted(alarms, reverse=True)]
        self._report()

    def _report(self) -> None:
        state, images = self.state, len(self.state["taught"])
        boxes = sum(map(count_defects, self._taught()))
        found = [f"{boxes} defects in {images} unlabelled images"] * bool(self._unlabelled)
        found += [f"{len(state['alarms'])} false alarms"] * bool(self._known)
        logger.info(f"Iteration {self.trainer.done}: the teacher finds {', and '.join(found)}.")
        if not images:
            return
        self.trainer.storage.put_scalar("teacher/boxes_per_image", boxes / images, smoothing_hint=False)
        if (most := state["most_per_image"]) >= _DRIFT_RATIO * boxes / images and most:
            logger.warning(
                f"The teacher is drifting to background: it finds {boxes / images:.2g} defects in an image, "
                f"where it found {most:.2g}. Compare the run's escape rate with the baseline's."
            )
        elif not boxes:
            logger.warning(
                "The teacher sees only background in the unlabelled images, so it learns nothing from them. "
                "If they are all good, give them as DATASETS.GOOD."
            )
        state["most_per_image"] = max(most, boxes / images)

    def _taught(self) -> list[ImageRecord]:
        return [
            replace(
                self._unlabelled[index],
                boxes=np.reshape(boxes, (-1, 4)),
                classes=np.array(classes, np.int64),
                crowd=np.array(crowd, bool),
                certainties=None if certainties is None else np.array(certainties),
            )
            for index, boxes, classes, crowd, certainties in self.state["taught"]
        ]

    def _teach(self) -> None:
        taught = self._taught()
        alarms = [(self._known[index], np.array(box)) for index, box in self.state["alarms"]]
        if not any(map(count_defects, taught)):  # surface alone would teach it to find nothing
            taught = self._labelled if alarms else []
        cfg, trainer = self._cfg, self.trainer
        records, subjects = build_lesson(taught, alarms, self._pipeline.tiled, cfg.INPUT.TILING.EMPTY_SHARE)
        stream = lesson_stream(cfg, records, subjects, self._pipeline) if subjects else None
        trainer.add_to_batches(
            build_extra_loader(cfg, stream, trainer.done, trainer.device) if stream else None
        )

    def _surveyor(self) -> Surveyor:
        if self._cfg.TEACHER.WEIGHTS:
            return self._stored_teacher()
        detector = self.trainer.final_detector
        share_buffers(detector)
        return Surveyor(detector, self._pipeline, self._dataset.categories, self._cfg.SOLVER.AMP.ENABLED)

    def _stored_teacher(self) -> Surveyor:
        path = Path(self._cfg.TEACHER.WEIGHTS).expanduser()
        stored = load_checkpoint(path)
        known = {category.name for category in stored.categories}
        if missing := [each.name for each in self._dataset.categories if each.name not in known]:
            raise UserError(f"TEACHER.WEIGHTS {path} does not know the classes {', '.join(missing)}")
        cfg = with_values(stored.cfg, {"MODEL.DEVICE": str(self.trainer.device)})
        model = restore_model(replace(stored, cfg=cfg), path)
        pipeline = Pipeline.from_config(cfg, stored.categories)
        return Surveyor(model, pipeline, self._dataset.categories, self._cfg.SOLVER.AMP.ENABLED)
