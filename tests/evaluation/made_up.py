"""Labelled images and detections, written out by hand or drawn from a seed."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.evaluation.parts import JudgedSplit, Prediction
from contreg_d2.runtime.acceptance import Observation
from contreg_d2.runtime.detections import Detections

CATEGORIES = [Category(1, "pit"), Category(2, "scratch")]
NAMES = ["pit", "scratch", "dent"]  # the model lacks the last


def square(x, side=40, y=0):
    return [x, y, x + side, y + side]


def predicted(labels=(), found=(), fault="", crowd=False, id=0):
    """`labels` are (corners, class) and `found` (corners, class, score)."""
    boxes = np.array([label[0] for label in labels], float).reshape(-1, 4)
    classes = np.array([label[1] for label in labels], int)
    record = ImageRecord(
        id, Path(f"{id}.png"), f"{id}.png", 900, 900, boxes, classes, np.full(len(boxes), crowd)
    )
    found = sorted(found, key=lambda item: -item[2])
    detections = Detections(
        np.array([item[0] for item in found], float).reshape(-1, 4),
        np.array([item[2] for item in found], float),
        np.array([item[1] for item in found], int),
        CATEGORIES,
    )
    return Prediction(record, Observation(detections, fault))


def defective(score, label=0, fault=""):
    return predicted([(square(0), label)], [(square(0), min(label, 1), score)] if score else [], fault)


def good(score, label=0, fault=""):
    return predicted([], [(square(0), label, score)] if score else [], fault)


def of_part(prediction, part):
    return replace(prediction, record=replace(prediction.record, part=part))


def judged(predictions, rule):
    return JudgedSplit(predictions, rule, NAMES)
