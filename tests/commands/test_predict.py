import csv
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from contreg_d2.commands import main
from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.inference import Predictor
from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint
from tests.tiny import read_json


def predict(weights, source, output, *flags):
    status = main(
        ["predict", *map(str, ["--weights", weights, "--input", source, "--output", output, *flags])]
    )
    with (output / "verdicts.csv").open(encoding="utf-8-sig", newline="") as stream:
        return status, {row["image"]: row for row in csv.DictReader(stream)}


@pytest.mark.parametrize("suffix", [".pth", ".onnx"])
def test_an_export_alone_predicts_what_the_run_scored(surfaces, finished_run, tmp_path, suffix):
    weights = tmp_path / f"model{suffix}"
    assert main(["export", "--weights", str(finished_run / "model_best.pth"), "--output", str(weights)]) == 0
    status, verdicts = predict(weights, surfaces / "images/test", tmp_path)
    assert status == 0

    predicted, truth = COCO(tmp_path / "predictions.json"), COCO(finished_run / "test/ground_truth.json")
    scored = read_json(finished_run / "test/coco_instances_results.json")
    threshold = read_json(finished_run / "results.json")["val"]["confidence"]
    band = read_json(finished_run / "results.json")["val"]["parts"]["rule"]["review_threshold"]
    assert list(predicted.cats.values()) == [{"id": c["id"], "name": c["name"]} for c in truth.cats.values()]
    for ours, theirs in zip(predicted.imgs.values(), truth.imgs.values(), strict=True):
        assert theirs["file_name"].endswith(ours["file_name"])
        expected = [found for found in scored if found["image_id"] == theirs["id"]]
        for key in ("score", "bbox", "category_id"):
            actual = [found[key] for found in predicted.imgToAnns[ours["id"]]]
            np.testing.assert_allclose(actual, [found[key] for found in expected], atol=1e-3)
        doubted = max((found["score"] for found in expected), default=0) >= band
        failed = any(found["score"] >= threshold for found in expected)
        assert verdicts[ours["file_name"]]["verdict"] == (
            "fail" if failed else "review" if doubted else "pass"
        )
        assert Image.open(tmp_path / "pictures" / f"{ours['file_name']}.jpg").size == (512, 512)


def test_an_unreadable_image_is_never_a_pass_and_the_rest_go_on(surfaces, finished_run, tmp_path):
    source = shutil.copytree(surfaces / "images/test", tmp_path / "line 3" / "긁힘")
    (source / "a_cut.png").write_bytes((source / "test_0000.png").read_bytes()[:900])
    (source / "empty.JPG").touch()
    (source / "Thumbs.db").write_text("not an image")
    weights = finished_run / "model_best.pth"
    # The second call must not take the first one's pictures for input.
    for _ in range(2):
        status, verdicts = predict(weights, source.parent, source.parent / "found", "--threshold", 1)
        assert status == 3
        assert [row["verdict"] for row in verdicts.values()] == ["unreadable"] * 2 + ["pass"] * 7
    assert "a_cut.png" in verdicts["긁힘/a_cut.png"]["error"]


def test_names_stay_text_in_a_spreadsheet(surfaces, finished_run, tmp_path):
    categories = [Category(7 * index, f"={index}+1") for index in range(3)]
    renamed = replace(load_checkpoint(finished_run / "model_best.pth"), categories=categories)
    save_checkpoint(renamed, tmp_path / "model.pth")
    image = shutil.copy(surfaces / "images/test/test_0000.png", tmp_path / "@sum.png")
    _, verdicts = predict(tmp_path / "model.pth", image, tmp_path, "--threshold", 0, "--pictures", "none")
    assert verdicts["'@sum.png"]["classes"].startswith("'=")
    assert {a["category_id"] for a in read_json(tmp_path / "predictions.json")["annotations"]} <= {0, 7, 14}
    assert not (tmp_path / "pictures").exists()


def test_a_second_call_leaves_no_picture_of_an_image_that_now_passes(surfaces, finished_run, tmp_path):
    arguments = (finished_run / "model_best.pth", surfaces / "images/test", tmp_path, "--pictures", "failed")
    predict(*arguments, "--threshold", 0)
    assert len(list(tmp_path.glob("pictures/*"))) == 7
    predict(*arguments, "--threshold", 1)
    assert not list(tmp_path.glob("pictures/*"))


def test_a_path_and_its_grey_or_colour_array_give_the_same(surfaces, finished_run):
    predictor, path = Predictor(finished_run / "model_best.pth"), surfaces / "images/test/test_0001.png"
    everything = predictor(path, threshold=0)
    assert len(predictor(str(path))) == sum(everything.scores >= predictor.threshold) < len(everything)
    for mode in (cv2.IMREAD_GRAYSCALE, cv2.IMREAD_COLOR):
        assert np.array_equal(predictor(cv2.imread(path, mode), threshold=0).boxes, everything.boxes)
    with pytest.raises(UserError, match="must be an H×W"):
        predictor(np.zeros((3, 64, 64), np.uint8))


class RunsCode:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return open, (str(self.mark), "w")


def test_bad_weights_are_named_and_run_no_code(finished_run, tmp_path):
    whole = (finished_run / "model_best.pth").read_bytes()
    (tmp_path / "cut.pth").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "other.onnx").write_text("no graph")
    torch.save({"contreg_format_version": 1, "model": RunsCode(tmp_path / "mark")}, tmp_path / "code.pth")
    torch.save({"contreg_format_version": 99}, tmp_path / "later.pth")
    causes = {
        "cut.pth": "damaged",
        "code.pth": "not a contreg_d2 checkpoint",
        "later.pth": "needs a newer",
        "absent.pth": "no such",
        "other.onnx": "cannot be read as ONNX",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}: .*{cause}"):
            Predictor(tmp_path / name)
    assert not (tmp_path / "mark").exists()
