import json

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from contreg_d2.data.records import Category, to_coco
from tests.data.exports import record

CATEGORIES = [Category(0, "긁힘"), Category(7, "=1+1")]


@pytest.mark.parametrize(
    ("ids", "written"),
    [
        ([0, 5, 2], [0, 5, 2]),
        (["a_1", "007", "7"], ["a_1", "007", "7"]),
        ([1, 1, 2], [1, 3, 2]),
        ([1, "1", "2"], ["1", "3", "2"]),
    ],
)
def test_perfect_predictions_score_100_in_plain_pycocotools(ids, written):
    records = [
        record("a.png", [[0, 0, 10, 10], [20, 20, 70, 60]], [0, 1], id=ids[0]),
        record("b.png", [[5, 5, 9, 30]], [1], id=ids[1]),
        record("c.png", id=ids[2]),
    ]
    truth = COCO()
    truth.dataset = json.loads(json.dumps(to_coco(records, CATEGORIES)))
    truth.createIndex()
    assert [image["id"] for image in truth.dataset["images"]] == written
    assert truth.dataset["categories"] == [{"id": 0, "name": "긁힘"}, {"id": 7, "name": "=1+1"}]
    found = [(0, 0, [0, 0, 10, 10]), (0, 7, [20, 20, 50, 40]), (1, 7, [5, 5, 4, 25])]
    detections = [{"image_id": written[i], "category_id": c, "bbox": box, "score": 1} for i, c, box in found]
    evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[[0, 3, 4]] == pytest.approx(1)
