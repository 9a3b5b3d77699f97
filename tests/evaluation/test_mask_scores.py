from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from contreg_d2.data.records import Category, ImageRecord, to_coco
from contreg_d2.evaluation.matching import label_masks
from contreg_d2.evaluation.paired import ap_differences
from contreg_d2.evaluation.results import MatchedSplit
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runs.scores import write_coco
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.outlines import Mask

CATEGORIES = [Category(7, "scratch"), Category(0, "pit"), Category(3, "unused")]
SIZE = HEIGHT, WIDTH = 90, 120


def around(polygons):
    return np.array([[*each.min(0), *each.max(0)] for each in polygons]).reshape(-1, 4)


@pytest.fixture(scope="module")
def split():
    """Triangles, each in a cell of its own, with two guesses at each."""
    random, records, found = np.random.default_rng(0), [], []
    for id in range(15):
        corners = np.array([[3, 3], [26, 10], [8, 80]])
        shapes = [corners + random.uniform(-2, 2, (3, 2)) + (30 * cell, 0) for cell in range(id % 5)]
        classes, crowd = random.integers(2, size=len(shapes)), random.random(len(shapes)) < 0.15
        outlines = [[each] for each in shapes] or None
        records.append(ImageRecord(id, Path(), "", WIDTH, HEIGHT, around(shapes), classes, crowd, outlines))
        guesses = [each + random.normal(0, 2, (3, 2)) for each in shapes * 2]
        masks = np.array([Mask.of_outline([each], *SIZE) for each in guesses], object)
        scores, labels = random.random(len(guesses)), np.append(classes, random.permutation(classes))
        found.append(
            Detections(around(guesses), scores, labels, CATEGORIES, masks, SIZE)[np.argsort(-scores)]
        )
    return records, found


@pytest.mark.parametrize("polygons", [False, True])
def test_plain_pycocotools_gives_the_same_mask_ap(split, tmp_path, polygons):
    matched = MatchedSplit(*split, CATEGORIES)
    write_coco(RunFolder(tmp_path), "", matched)
    truth = COCO(tmp_path / "ground_truth.json")
    if polygons:  # as in the user's own file
        truth.dataset = to_coco(split[0], CATEGORIES, polygons=True)
        truth.createIndex()
    plain = COCOeval(truth, truth.loadRes(str(tmp_path / "coco_instances_results.json")), "segm")
    plain.evaluate(), plain.accumulate(), plain.summarize()
    ours = matched.mask_scores(0.5)
    assert 10 < ours.AP < matched.average_precision.AP
    assert pytest.approx(100 * plain.stats[:3]) == [ours.AP, ours.AP50, ours.AP75]


def test_miou_is_that_of_maps_with_one_class_a_pixel(split):
    counts = np.zeros((4, 4))  # the classes, the background, and the crowds
    for record, found in zip(*split, strict=True):
        true, own = np.full((2, *SIZE), 2)
        for mask, label in zip(label_masks(record), np.where(record.crowd, 3, record.classes), strict=True):
            true[mask.pixels(*SIZE)] = label
        sure = found.above(0.4)[::-1]
        for mask, label in zip(sure.masks, sure.labels, strict=True):
            own[mask.pixels(*SIZE)] = label
        np.add.at(counts, (true, own), 1)
    counts = counts[:3, :3]
    ious = 100 * counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())
    ours = MatchedSplit(*split, CATEGORIES).mask_scores(0.4)
    assert (ours.mIoU, ours.defect_mIoU) == pytest.approx((ious.mean(), ious[:2].mean()))
    assert [own["IoU"] for own in ours.per_class.values()] == pytest.approx([*ious[:2], None])


def test_a_box_without_an_outline_counts_neither_for_nor_against(split):
    record = replace(split[0][4], crowd=np.zeros(4, bool))
    masks = np.array(label_masks(record), object)
    found = Detections(record.boxes, np.ones(4), record.classes, CATEGORIES, masks, SIZE)
    mixed = replace(record, outlines=[[], [], *record.outlines[2:]])
    scores = MatchedSplit([mixed], [found[1:]], CATEGORIES).mask_scores(0.5)
    assert (scores.AP, scores.mIoU) == pytest.approx((100, 100))
    assert MatchedSplit([replace(record, outlines=None)], [found], CATEGORIES).mask_scores(0.5) is None
    assert MatchedSplit([record], [replace(found, shapes=None)], CATEGORIES).mask_scores(0.5) is None


def test_two_models_are_compared_by_their_masks_too(split):
    records, found = split
    filled = [replace(own, shapes=np.array([*map(Mask.of_box, own.boxes)], object)) for own in found]
    a, b = (MatchedSplit(records, own, CATEGORIES) for own in (filled, found))
    differences = ap_differences(a, b)
    assert differences["AP"].difference == 0 < differences["segm.AP"].interval[0]
    assert differences["segm.AP"].b == pytest.approx(b.mask_scores(0.5).AP)
