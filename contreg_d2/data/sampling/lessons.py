"""From what a teacher found in a survey to samples to train on: pseudo-labels and mined false alarms."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from contreg_d2.data.records import ImageRecord
from contreg_d2.runtime.detections import Detections, box_overlaps, suppress

from .augment import touches
from .stream import SampleSource, epoch_sources

_DOUBT = 0.5  # a detection above this share of its threshold is not taken for background
_SAME_PLACE = 0.6  # IoU
_ALARMS_PER_IMAGE = 3
_FAINTEST, _CERTAIN = 0.3, 1.5  # scores of soft labels, in thresholds
_SAME_SOFT_PLACE = 0.5  # IoU


def softly_labelled(record: ImageRecord, found: Detections, thresholds: np.ndarray) -> ImageRecord:
    """An unlabelled image with the teacher's boxes, faint ones too, and a certainty that follows each score.

    A cut at the threshold would teach that a near miss is background, and lose the teacher's ranking.
    """
    found = _inside(record, found[found.scores >= _FAINTEST * thresholds[found.labels]])
    found = found[suppress(found.boxes, np.zeros(len(found), int), _SAME_SOFT_PLACE)[0]]
    certainties = np.minimum(found.scores / (_CERTAIN * thresholds[found.labels]), 1)
    crowd = np.zeros(len(found), bool)
    return replace(record, boxes=found.boxes, classes=found.labels, crowd=crowd, certainties=certainties)


def count_defects(record: ImageRecord) -> int:
    """The pseudo-labels whose score reached their threshold."""
    if record.certainties is None:
        return int((~record.crowd).sum())
    return int((record.certainties >= 1 / _CERTAIN).sum())


def pseudo_labelled(record: ImageRecord, found: Detections, thresholds: np.ndarray) -> ImageRecord:
    """An unlabelled image with the detections that reach their class's threshold as its boxes.

    A doubtful detection elsewhere becomes a crowd region, which is not shown as empty surface.
    """
    found = _inside(record, found[found.scores >= _DOUBT * thresholds[found.labels]])
    doubtful = found.scores < thresholds[found.labels]
    order = np.argsort(doubtful, kind="stable")
    kept = order[suppress(found.boxes[order], np.zeros(len(order), int), _SAME_PLACE)[0]]
    boxes, doubtful = found.boxes[kept], doubtful[kept]
    echoes = doubtful & (box_overlaps(boxes, boxes[~doubtful]) > 0).any(1)
    return replace(record, boxes=boxes[~echoes], classes=found.labels[kept][~echoes], crowd=doubtful[~echoes])


def false_alarms(record: ImageRecord, found: Detections, thresholds: np.ndarray) -> Detections:
    """The strongest detections, doubtful ones included, that touch no true box of a known image."""
    found = _inside(record, found[found.scores >= _DOUBT * thresholds[found.labels]])
    found = found[np.array([not touches(record.boxes, box).any() for box in found.boxes], bool)]
    return found[suppress(found.boxes, np.zeros(len(found), int), 0.0, limit=_ALARMS_PER_IMAGE)[0]]


def build_lesson(
    taught: Sequence[ImageRecord],
    alarms: Sequence[tuple[ImageRecord, np.ndarray]],
    tiled: bool,
    empty_share: float,
) -> tuple[list[ImageRecord], list[SampleSource]]:
    """The images of a lesson, and the samples of one pass over it.

    Args:
        taught: images with boxes to learn.
        alarms: the image and the box of each false alarm, the strongest first.
        empty_share: the most of the lesson that is empty surface. False alarms may add as much again.
    """
    records = list(taught)
    odds = empty_share / (1 - empty_share)
    if tiled:
        subjects = epoch_sources(records, tiled, empty_share)
    else:  # an image whose only boxes are doubtful is neither good nor defective
        subjects = [SampleSource(i) for i, record in enumerate(records) if not record.crowd.all()]
        clean = [SampleSource(i) for i, record in enumerate(records) if not len(record.boxes)]
        subjects += clean[: round(odds * len(subjects))]
    places: dict[ImageRecord, int] = {}
    for record, box in alarms[: round(empty_share * len(subjects))]:
        if record not in places:
            places[record] = len(records)
            records.append(record)
        marked = records[places[record]]
        subjects.append(SampleSource(places[record], len(marked.boxes) if tiled else None))
        # As a crowd region it draws a crop to itself, and is no target.
        records[places[record]] = replace(
            marked,
            boxes=np.vstack([marked.boxes, box]),
            classes=np.append(marked.classes, 0),
            crowd=np.append(marked.crowd, True),
            outlines=marked.outlines and [*marked.outlines, []],
        )
    return records, subjects


def _inside(record: ImageRecord, found: Detections) -> Detections:
    boxes = found.boxes.clip(0, [record.width, record.height] * 2)
    return replace(found, boxes=boxes)[(boxes[:, 2:] - boxes[:, :2] >= 1).all(1)]
