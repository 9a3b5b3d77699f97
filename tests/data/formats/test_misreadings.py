"""Files that could be read wrongly without a word."""

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from contreg_d2.config.datasets import require_boxes
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.options import ReadOptions
from contreg_d2.errors import UserError
from tests.data.exports import (
    FORMATS,
    Sample,
    coco,
    contents,
    expected,
    export,
    filled,
    note,
    records,
    refusal,
    write,
    write_image,
)


def yolo(root, line, count=1):
    for number in range(count):
        write_image(root / f"{number}.png", (100, 100))
        write(root / f"{number}.txt", line)
    return root


def one_annotation(root, **fields):
    content = coco([Sample("a.png", [("pit", 0, 0, 1, 1)])])
    content["annotations"][0] |= fields
    write_image(root / "a.png")
    write(root / "annotations.json", content)
    return root


def test_brush_masks_are_noted_and_a_key_makes_them_targets(tmp_path):
    marked = np.zeros((20, 40), np.uint8, order="F")
    marked[3:15, 5:30] = np.random.default_rng(0).random((12, 25)) < 0.95
    packed = coco_masks.encode(marked)
    packed["counts"] = packed["counts"].decode()
    dataset = load_dataset(one_annotation(tmp_path, bbox=[], iscrowd=1, segmentation=packed))
    assert note(dataset, "CROWD_AS_TARGETS").startswith("1 of the 1 boxes")
    with pytest.raises(UserError, match="iscrowd"):
        require_boxes(dataset.splits["train"], "train split")
    record = records(load_dataset(tmp_path, options=ReadOptions(crowd_as_targets=True)))["a.png"]
    assert (record.boxes.tolist(), record.crowd.tolist()) == ([[5, 3, 30, 15]], [False])
    assert filled(record.outlines[0])[marked > 0].all()


@pytest.mark.parametrize(
    ("fields", "noted"),
    [
        ({"bbox": [10, 4, 18, 10], "area": 48}, True),
        ({"bbox": [20, 10, 30, 18]}, True),
        ({"bbox": [10, 4, 18, 10], "area": 180}, False),
        ({"bbox": [0, 0, 18, 10], "area": 180}, False),
    ],
)
def test_a_bbox_of_corners(tmp_path, fields, noted):
    assert any("corners" in line for line in load_dataset(one_annotation(tmp_path, **fields)).notes) == noted


@pytest.mark.parametrize(("line", "noted"), [("0 .75 .75 .875 .875", True), ("0 .5 .5 .9 .9", False)])
def test_yolo_lines_of_corners(tmp_path, line, noted):
    assert any("corners" in each for each in load_dataset(yolo(tmp_path, line)).notes) == noted


@pytest.mark.parametrize("keypoints", [".7 .7 2", ".68 .7 2 0 0 0", ".68 .7 1 .72 .7 1", ".68 .7 .72 .72"])
def test_pose_lines_give_their_box(tmp_path, keypoints):
    dataset = load_dataset(yolo(tmp_path, f"0 .7 .7 .1 .1 {keypoints}"))
    assert contents(dataset) == {"0.png": [("0", 65, 65, 75, 75)]}
    assert note(dataset, "keypoints")


def test_polygons_are_not_taken_for_poses(tmp_path):
    assert contents(load_dataset(yolo(tmp_path, "0 .5 .5 .6 .5 .6 .6 .5 .6")))["0.png"] == [
        ("0", 50, 50, 60, 60)
    ]
    write(yolo(tmp_path, "0 .7 .7 .1 .1 .68 .7") / "data.yaml", "task: segment")
    assert contents(load_dataset(tmp_path))["0.png"] == [("0", 10, 10, 70, 70)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("0 0,25 0,25 0,25 0,25", "decimal points"), ("imagesource:x\n8 6 24 6 24 18 8 18 pit 0", "DOTA")],
)
def test_a_cause_that_all_files_share_is_given_once(tmp_path, line, cause):
    _, problem = refusal(yolo(tmp_path, line, 12)).splitlines()
    assert cause in problem
    assert all(f" {number}.txt" in problem for number in range(12))


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_without_images(tmp_path, format):
    for image in (export(tmp_path, format) / "images").iterdir():
        image.unlink()
    assert "no images at all" in refusal(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_another_encoding_is_named_not_guessed(tmp_path, format):
    samples = [Sample("a.png", [("划痕", 1, 1, 5, 5)])]
    for file in export(tmp_path, format, samples).rglob("*"):
        if file.suffix in FORMATS.values():
            write(file, file.read_text("utf-8").encode("gbk"))
    assert "DATASETS.ENCODING" in refusal(tmp_path)
    assert contents(load_dataset(tmp_path, options=ReadOptions(encoding="gbk"))) == expected(samples)


def test_an_invisible_character_makes_no_second_class(tmp_path):
    samples = [Sample("a.png", [(name, 1, 1, 5, 5) for name in ("pit", "pit\0", "\u200bpit")])]
    assert [each.name for each in load_dataset(export(tmp_path, "labelme", samples)).categories] == ["pit"]
