"""From a teacher's detections to samples."""

from pathlib import Path

import numpy as np
import pytest

from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.data.sampling.lessons import (
    build_lesson,
    count_defects,
    false_alarms,
    pseudo_labelled,
    softly_labelled,
)
from contreg_d2.data.sampling.stream import SampleSource
from contreg_d2.runtime.detections import Detections

THRESHOLDS = np.array([0.6, 0.2])


def image(*boxes, crowd=False):
    count = len(boxes)
    corners = np.reshape(boxes, (-1, 4)).astype(float)
    return ImageRecord(
        1, Path("a.png"), "a.png", 100, 100, corners, np.zeros(count, int), np.full(count, crowd)
    )


def detections(*rows):
    rows = np.array(rows, float)
    return Detections(
        rows[:, :4], rows[:, 4], rows[:, 5].astype(int), [Category(1, "pit"), Category(2, "rust")]
    )


def test_each_class_has_its_threshold_and_a_place_gets_one_label():
    found = detections(
        [0, 0, 20, 20, 0.7, 0],
        [30, 30, 50, 50, 0.5, 0],  # doubtful, and on the next but one
        [70, 0, 90, 20, 0.4, 0],  # doubtful, on its own
        [31, 30, 50, 50, 0.3, 1],
        [0, 0, 20, 21, 0.3, 1],  # the first, under another class
        [0, 70, 20, 90, 0.29, 0],  # background
        [90, 90, 120, 120, 0.25, 1],
        [100, 0, 120, 20, 0.25, 1],  # outside
    )
    record = pseudo_labelled(image(), found, THRESHOLDS)
    assert record.boxes.tolist() == [[0, 0, 20, 20], [31, 30, 50, 50], [90, 90, 100, 100], [70, 0, 90, 20]]
    assert (record.classes.tolist(), record.crowd.tolist()) == ([0, 1, 1, 0], [False, False, False, True])


def test_a_soft_label_is_as_certain_as_its_score_is_high_for_its_class():
    found = detections(
        [0, 0, 20, 20, 0.95, 0],
        [0, 0, 20, 21, 0.5, 1],  # the first, under another class
        [70, 0, 90, 20, 0.45, 0],
        [30, 30, 50, 50, 0.24, 1],
        [0, 70, 20, 90, 0.17, 0],  # too faint
        [90, 90, 120, 120, 0.09, 1],
    )
    record = softly_labelled(image(), found, THRESHOLDS)
    assert record.boxes.tolist() == [[0, 0, 20, 20], [70, 0, 90, 20], [30, 30, 50, 50], [90, 90, 100, 100]]
    assert record.certainties == pytest.approx([1, 0.5, 0.8, 0.3])
    assert count_defects(record) == 2


def test_a_badly_placed_box_on_a_defect_is_no_false_alarm():
    found = detections(
        [18, 18, 40, 40, 0.9, 1], [60, 60, 80, 80, 0.8, 0], [70, 70, 90, 90, 0.7, 1], [0, 60, 9, 69, 0.1, 0]
    )
    assert false_alarms(image([0, 0, 20, 20]), found, THRESHOLDS).boxes.tolist() == [[60, 60, 80, 80]]


def test_a_doubtful_image_is_not_taught_as_good_and_clean_ones_do_not_swamp_the_defects():
    taught = [image([0, 0, 9, 9], crowd=True), *(image([0, 0, 9, 9]) for _ in range(3)), *[image()] * 50]
    _, subjects = build_lesson(taught, [], tiled=False, empty_share=0.25)
    assert [source.image for source in subjects] == [1, 2, 3, 4]


@pytest.mark.parametrize("tiled", [True, False])
def test_the_strongest_false_alarms_are_shown_and_are_no_targets(tiled):
    good, taught = image(), [image([0, 0, 9, 9]) for _ in range(4)]
    alarms = [(good, np.array([x, 50, x + 5, 55.0])) for x in range(0, 90, 10)]
    records, subjects = build_lesson(taught, alarms, tiled, empty_share=0.5)
    count = 4 if tiled else 2
    assert [s for s in subjects if s.image == 4] == [
        SampleSource(4, n if tiled else None) for n in range(count)
    ]
    assert records[4].boxes[:, 0].tolist() == [0, 10, 20, 30][:count] and records[4].crowd.all()
    assert not len(good.boxes)
