"""A model with masks, a scale and limits, from training to its bundle."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from contreg_d2.commands import main
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.inference import Predictor
from tests.tiny import read_json, tiny_run

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools' own
EVERYWHERE = {
    "image_width": 64,
    "image_height": 64,
    "zones": [{"polygon": [[0, 0], [64, 0], [64, 64], [0, 64]], "ignore": True}],
}


def contreg(*arguments):
    return main([*map(str, arguments)])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("masks")
    write_surface_dataset(root / "data", counts=(16, 7, 7), size=64, shapes=True)
    keys = {"SOLVER.MAX_ITER": 60, "SOLVER.BASE_LR": 0.01, "MODEL.DENSE.FLIP_AVERAGING": "off"}
    keys |= {"MODEL.MASK_ON": True, "INPUT.MM_PER_PIXEL": 0.5}
    tiny_run(root / "data", root / "run", keys, "dense/r18_baseline.yaml")
    assert contreg("export", "--weights", root / "run/model_best.pth", "--bundle", root / "bundle") == 0
    return root


def test_results_hold_the_mask_ap_of_pycocotools(root):
    truth = COCO(root / "data/annotations/instances_test.json")
    plain = COCOeval(truth, truth.loadRes(str(root / "run/test/coco_instances_results.json")), "segm")
    plain.evaluate(), plain.accumulate(), plain.summarize()
    ours = read_json(root / "run/results.json")["test"]["segm"]
    assert ours["AP50"] > 0 and [ours["AP"], ours["AP50"]] == pytest.approx(100 * plain.stats[:2])
    assert ours["mIoU"] > ours["defect_mIoU"] > 0


def test_the_bundle_gives_the_masks_and_sizes_of_the_checkpoint(root, tmp_path):
    flags = ["--input", root / "data/images/test", "--output"]
    subprocess.run([sys.executable, "-B", root / "bundle/predict.py", *flags, tmp_path / "a"], check=True)
    assert contreg("predict", "--weights", root / "run/model_best.pth", *flags, tmp_path / "b") == 0
    theirs, ours = (read_json(tmp_path / name / "predictions.json")["annotations"] for name in "ab")
    best = sorted(ours, key=lambda own: -own["score"])[:10]
    assert any(own["measured_on"] == "mask" for own in best)
    for own in best:
        other = min(theirs, key=lambda each: abs(each["score"] - own["score"]))
        assert (coco.decode(own["segmentation"]) != coco.decode(other["segmentation"])).sum() <= 1
        assert other["length_mm"] == pytest.approx(own["length_mm"], abs=0.5)
        if own["measured_on"] == "mask":
            assert own["area_mm2"] == coco.area(own["segmentation"]) / 4
    assert "shapely" in (root / "bundle/requirements.txt").read_text()


def test_calibrate_stores_a_scale_and_limits_and_evaluate_applies_them_to_the_labels(root, tmp_path):
    (limits := tmp_path / "limits.json").write_text(json.dumps(EVERYWHERE))
    keys = ["INPUT.MM_PER_PIXEL", 0.25, "TEST.RULE.LIMITS", limits, "TEST.RULE.REVIEW_THRESHOLD", 0.002]
    line, image = tmp_path / "line.pth", root / "data/images/test/test_0001.png"
    assert contreg("calibrate", "--weights", root / "run/model_best.pth", "--output", line, *keys) == 0
    limits.unlink()
    before, after = (Predictor(path).observe(image).found[:3] for path in (root / "run/model_best.pth", line))
    np.testing.assert_allclose(after.length_mm, before.length_mm / 2)
    assert (
        contreg("evaluate", "--weights", line, "--data", root / "data", "--output", tmp_path / "scores") == 0
    )
    parts = read_json(tmp_path / "scores/results.json")["test"]["parts"]
    assert (parts["defective"]["images"], parts["good"]["verdicts"]["pass"]) == (0, 7)


@pytest.mark.parametrize("edited", [False, True])
def test_a_bundle_takes_limits_from_a_file_or_from_its_rule(root, tmp_path, edited):
    bundle, zone = shutil.copytree(root / "bundle", tmp_path / "bundle"), np.full((64, 64), 255, np.uint8)
    zone[0, 0] = 0
    Image.fromarray(zone).save(bundle / "zone.png")
    limits = {"mm_per_pixel": 2, "zones": [{"mask": "zone.png", "min_area_mm2": 9}]}
    (bundle / "limits.json").write_text(json.dumps(limits))
    if edited:
        (bundle / "rule.json").write_text(json.dumps(read_json(bundle / "rule.json") | {"limits": limits}))
    flags = ["--input", root / "data/images/test/test_0001.png", "--output", tmp_path / "out"]
    assert (
        contreg("predict", "--weights", bundle, *flags, *["--limits", bundle / "limits.json"] * (not edited))
        == 0
    )
    written = read_json(tmp_path / "out/predictions.json")
    assert written["info"]["rule"]["limits"]["image_width"] == 64
    own = written["annotations"][0]
    pixels = own["area"] if own["measured_on"] == "mask" else np.prod(own["bbox"][2:])
    assert own["area_mm2"] == pytest.approx(4 * pixels)
