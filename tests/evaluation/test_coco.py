import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from contreg_d2.data.dataset.catalog import load_registered
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.records import Category, ImageRecord, to_coco
from contreg_d2.evaluation.results import MatchedSplit
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runs.scores import write_coco
from contreg_d2.runtime.detections import Detections
from tests.report.fabricated import plain_figures
from tests.tiny import read_json

CATEGORIES = [Category(7, "긁힘"), Category(0, "pit"), Category(3, "unused")]


def image(id, boxes, classes, crowd=False):
    boxes, classes = np.array(boxes, float).reshape(-1, 4), np.array(classes, np.int64)
    return ImageRecord(
        id, Path(f"{id}.png"), f"{id}.png", 900, 900, boxes, classes, np.full(len(boxes), crowd)
    )


def score(records, detections, folder, cap=None):
    found = [
        Detections(
            np.array(boxes, float).reshape(-1, 4), np.array(scores, float), np.array(labels, int), CATEGORIES
        )
        for boxes, scores, labels in detections
    ]
    matched = MatchedSplit(records, found, CATEGORIES, cap)
    write_coco(RunFolder(folder), "", matched)
    return asdict(matched.average_precision), matched.matches


def perfect(records):
    return [(record.boxes, np.ones(len(record.boxes)), record.classes) for record in records]


@pytest.mark.parametrize("ids", [(0, 5), ("a_1", "007")])
def test_perfect_detections_score_100_under_the_users_own_ids(tmp_path, ids):
    records = [image(ids[0], [0, 0, 10, 10], [0]), image(ids[1], [5, 5, 200, 200], [1])]
    figures, _ = score(records, perfect(records), tmp_path)
    assert [figures[name] for name in ("AP", "AP50", "AP75", "APs", "APl")] == pytest.approx([100] * 5)
    assert figures["APm"] is None and figures["per_class"]["unused"]["AP"] is None
    written = json.loads((tmp_path / "coco_instances_results.json").read_text())
    assert [(r["image_id"], r["category_id"]) for r in written] == [(ids[0], 7), (ids[1], 0)]


def test_plain_pycocotools_scores_the_files_to_the_same_figures(tmp_path):
    rng, records, detections = np.random.default_rng(0), [], []
    for id in range(12):
        corners, classes = rng.uniform(0, 700, (id % 5, 2)), rng.integers(2, size=id % 5)
        boxes = np.hstack([corners, corners + rng.uniform(15, 150, (id % 5, 1))])
        records.append(image(id, boxes, classes))
        guesses = np.vstack([boxes, boxes]) + rng.normal(0, 3, (2 * len(boxes), 4))
        detections.append((guesses, rng.random(len(guesses)), [*classes, *rng.permutation(classes)]))
    figures, _ = score(records, detections, tmp_path)
    truth = COCO(tmp_path / "ground_truth.json")
    for categories, ours in (([0, 3, 7], figures), ([7], figures["per_class"]["긁힘"])):
        plain = COCOeval(truth, truth.loadRes(str(tmp_path / "coco_instances_results.json")), "bbox")
        plain.params.catIds = categories
        plain.evaluate(), plain.accumulate(), plain.summarize()
        expected = dict(zip(("AP", "AP50", "AP75", "APs", "APm", "APl"), 100 * plain.stats, strict=False))
        assert 5 < ours["AP"] < 95
        for name in expected.keys() & ours.keys():
            assert ours[name] == pytest.approx(expected[name])


@pytest.mark.parametrize("registered", [False, True])
def test_sizes_follow_the_files_own_areas(tmp_path, registered):
    """A slanting scratch has a large box and a small area."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for id, (side, width) in enumerate([(150, 4), (150, 30), (150, 90), (60, 5), (60, 50), (20, 9)] * 2, 1):
        Image.fromarray(rng.integers(256, size=(200, 200), dtype=np.uint8)).save(tmp_path / f"{id}.png")
        images.append({"id": id, "file_name": f"{id}.png", "width": 200, "height": 200})
        polygon = [0, 0, width, 0, side, side, side - width, side]
        shape = {"bbox": [0, 0, side, side], "segmentation": [polygon], "area": side * width, "iscrowd": 0}
        annotations.append({"id": id, "image_id": id, "category_id": 7, **shape})
    truth = {"info": {}, "images": images, "annotations": annotations, "categories": [{"id": 7, "name": "a"}]}
    (tmp_path / "annotations.json").write_text(json.dumps(truth))
    if registered:
        register_coco_instances(tmp_path.name, {}, str(tmp_path / "annotations.json"), str(tmp_path))
        dataset = load_registered([], [tmp_path.name], 10**6)
    else:
        dataset = load_dataset(tmp_path)
    records = [record for split in dataset.splits.values() for record in split]
    guesses = [(r.boxes + rng.uniform(0, 8, (1, 4)), rng.random(1), [0]) for r in records]
    figures, _ = score(records, guesses, tmp_path / "out")
    found = read_json(tmp_path / "out/coco_instances_results.json")
    for labels in (truth, read_json(tmp_path / "out/ground_truth.json")):
        plain = plain_figures(labels, found)
        assert {name: figures[name] for name in plain} == pytest.approx(plain)
    assert len({figures["APs"], figures["APm"], figures["APl"]} - {None}) == 3


def test_no_detections_score_zero(tmp_path):
    figures, matches = score([image(1, [0, 0, 10, 10], [0])], [([], [], [])], tmp_path)
    assert (figures["AP"], figures["AP50"], figures["APs"], figures["APl"]) == (0, 0, 0, None)
    assert matches.precision_recall(matches.best_f1_confidence()) == {
        "precision": 0,
        "recall": 0,
        "confidence": 0.5,
    }


def test_150_boxes_in_an_image_are_not_capped(tmp_path):
    records = [image(1, [[5 * i, 0, 5 * i + 4, 9] for i in range(150)], [0] * 150)]
    figures, matches = score(records, perfect(records), tmp_path)
    assert (figures["AP"], figures["AP50"], matches.precision_recall(1)["recall"]) == pytest.approx([100] * 3)


def test_pycocotools_gives_a_crowded_splits_ap_from_its_precision_table(tmp_path):
    records = [image(1, [[5 * i, 0, 5 * i + 4, 9] for i in range(150)], [0] * 150)]
    rng = np.random.default_rng(0)
    guesses = np.vstack([records[0].boxes] * 2) + rng.uniform(-0.9, 0.9, (300, 4))
    figures, _ = score(records, [(guesses, rng.random(300), [0] * 300)], tmp_path)
    truth = COCO(tmp_path / "ground_truth.json")
    plain = COCOeval(truth, truth.loadRes(str(tmp_path / "coco_instances_results.json")), "bbox")
    plain.params.maxDets = [300]
    plain.evaluate(), plain.accumulate()
    precision = plain.eval["precision"][..., 0, 0]
    assert 5 < figures["AP"] == pytest.approx(100 * precision[precision >= 0].mean())


def test_operating_points_on_a_worked_example(tmp_path):
    a, b, c, nothing = ([x, 0, x + 50, 50] for x in (0, 100, 200, 300))
    records = [
        image(1, [a, b, c], [0, 0, 0]),
        image(2, [a], [1]),
        image(3, [0, 0, 500, 500], [0], crowd=True),
    ]
    detections = [
        ([a, a, b, nothing, nothing, nothing, c], [0.9, 0.8, 0.7, 0.4, 0.35, 0.3, 0.2], [0] * 7),
        ([a, a], [0.65, 0.6], [0, 1]),
        ([b], [0.95], [0]),
    ]
    _, matches = score(records, detections, tmp_path)
    # A threshold lies just below the score that it must let through.
    assert matches.best_f1_confidence() == pytest.approx(0.5995)
    capped = [score(records, detections, tmp_path, cap)[1] for cap in (100, 3)]
    assert [own.confidence_for_recall(1) for own in capped] == pytest.approx([0.1995, 0.5995])
    assert matches.precision_recall(0.6) == pytest.approx(
        {"precision": 75, "recall": 250 / 3, "confidence": 0.6}
    )
    assert [matches.confidence_for_recall(recall) for recall in (0.5, 0.51, 1)] == pytest.approx(
        [0.6995, 0.5995, 0.1995]
    )
    assert matches.inspection_figures(0.6) == pytest.approx(
        {"confidence": 0.6, "recall": 75, "missed_per_image": 1 / 3, "false_alarms_per_image": 2 / 3}
    )


def test_a_detector_that_gives_300_detections_is_scored_as_plain_pycocotools_scores_it():
    records = [image(1, [[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]], [0, 0, 1])]
    boxes, labels = np.tile([500.0, 500, 510, 510], (300, 1)), np.zeros(300, int)
    boxes[[50, 150, 250]], labels[250] = records[0].boxes, 1
    found = Detections(boxes, np.linspace(0.9, 0.1, 300), labels, CATEGORIES)
    ours = MatchedSplit(records, [found], CATEGORIES).average_precision
    plain = plain_figures(to_coco(records, CATEGORIES), found.to_coco(1))
    assert {name: getattr(ours, name) for name in plain} == pytest.approx(plain)
    assert ours.per_class["pit"].AP == 100


def test_an_image_of_1000_boxes_raises_the_cap():
    records = [
        image(1, [[x, y, x + 9, y + 9] for x in range(0, 400, 10) for y in range(0, 250, 10)], [0] * 1000)
    ]
    matched = MatchedSplit(records, [Detections(*perfect(records)[0], CATEGORIES)], CATEGORIES)
    assert (matched.cap, matched.average_precision.AP) == (2000, 100)


def test_detectron2s_coco_evaluator_gives_a_runs_results(finished_run, tmp_path):
    folder, results = finished_run / "test", read_json(finished_run / "results.json")["test"]
    truth, found = (read_json(folder / name) for name in ("ground_truth.json", "coco_instances_results.json"))
    register_coco_instances(tmp_path.name, {}, str(folder / "ground_truth.json"), "")
    images, ids = DatasetCatalog.get(tmp_path.name), sorted(c["id"] for c in truth["categories"])
    evaluator = COCOEvaluator(tmp_path.name, distributed=False)
    evaluator.reset()
    for inputs in images:
        own = [item for item in found if item["image_id"] == inputs["image_id"]]
        xywh = torch.tensor([item["bbox"] for item in own]).reshape(-1, 4)
        instances = Instances(
            (inputs["height"], inputs["width"]),
            pred_boxes=Boxes(torch.cat([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], 1)),
            scores=torch.tensor([item["score"] for item in own]),
            pred_classes=torch.tensor([ids.index(item["category_id"]) for item in own]),
        )
        evaluator.process([inputs], [{"instances": instances}])
    theirs = evaluator.evaluate()["bbox"]
    assert results["AP"] > 1
    for name in ("AP", "AP50", "AP75", "APs"):
        assert theirs[name] == pytest.approx(results[name], abs=1e-3)
    assert theirs["AP-pit"] == pytest.approx(results["per_class"]["pit"]["AP"], abs=1e-3)
