import pytest

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.records import Category
from tests.data.exports import (
    SAMPLES,
    contents,
    expected,
    export,
    note,
    refusal,
    split_names,
    write,
    write_images,
    yolo,
)

NAMES = ["pit", "scratch"]


def part(root, images, labels, samples=SAMPLES, names=NAMES):
    write_images(root / images, samples)
    for sample in samples:
        write((root / labels / sample.name).with_suffix(".txt"), yolo(sample, names))


def test_roboflow_layout_without_the_test_folder_that_it_names(tmp_path):
    for split in ("train", "valid"):
        part(tmp_path, f"{split}/images", f"{split}/labels")
    write(tmp_path / "README.roboflow.txt", "1 2 3 4 5")
    write(
        tmp_path / "data.yaml",
        f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: {NAMES}",
    )
    dataset = load_dataset(tmp_path)
    assert contents(dataset) == expected(folder="train/images/") | expected(folder="valid/images/")
    assert [len(records) for records in dataset.splits.values()] == [3, 3, 0]
    assert dataset.categories == [Category(0, "pit"), Category(1, "scratch")]


def test_data_yaml_decides_splits_and_its_names_stay_text(tmp_path):
    for folder, sample in zip(("monday", "test", "friday"), SAMPLES, strict=True):
        part(tmp_path, f"images/{folder}", f"labels/{folder}", [sample])
    settings = "path: /content/x\ntrain: [images/monday, 'D:\\x\\images\\test']\nval: images/friday/\ntest:\n"
    write(tmp_path / "steel.yml", settings + "names:\n  1: 007\n  0: no\n")
    dataset = load_dataset(tmp_path)
    assert split_names(dataset) == {"train": ["a.png", "b.png"], "val": ["c.png"], "test": []}
    assert dataset.categories == [Category(0, "no"), Category(1, "007")]


def test_one_folder_as_both_train_and_val_is_reported(tmp_path):
    write(export(tmp_path, "yolo") / "data.yaml", f"train: images\nval: images\nnames: {NAMES}")
    assert ": 3 (" in note(load_dataset(tmp_path), "more than one split")


def test_darknet_layout(tmp_path):
    part(tmp_path, "obj_train_data", "obj_train_data")
    write(tmp_path / "obj.names", "pit\nscratch\n")
    write(
        tmp_path / "obj.data",
        "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names",
    )
    write(tmp_path / "train.txt", "data/obj_train_data/a.png\nC:\\darknet\\obj_train_data\\c.png\n")
    write(tmp_path / "test.txt", "data/obj_train_data/b.png\n")
    dataset = load_dataset(tmp_path)
    assert split_names(dataset) == {"train": ["a.png", "c.png"], "val": ["b.png"], "test": []}
    assert contents(dataset) == expected(folder="obj_train_data/")


def test_labelimg_folders_each_with_their_own_class_order(tmp_path):
    for folder, names in (("day1", NAMES), ("day2", NAMES[::-1])):
        part(tmp_path, folder, folder, names=names)
        write(tmp_path / folder / "classes.txt", "\n".join(names))
    assert contents(load_dataset(tmp_path)) == expected(folder="day1/") | expected(folder="day2/")


def test_without_names_classes_are_their_numbers(tmp_path):
    part(tmp_path, "images", "labels")
    write(tmp_path / "results.txt", "1 0.5 0.4 0.3 0.2\n")
    dataset = load_dataset(tmp_path)
    assert dataset.categories == [Category(0, "0"), Category(1, "1")]
    assert note(dataset, "named by their numbers")


@pytest.mark.parametrize(
    "line",
    ["1 0.25 0.25 0.75 0.5 0.5 0.75", "1.0 .5 .5 5e-1 .5", "1 0.5 0.5 0.5 0.5 17", "# x\n1 .5 .5 .5 .5 # y"],
)
def test_forms_of_a_line(tmp_path, line):
    write(export(tmp_path, "yolo") / "labels/a.txt", line)
    assert contents(load_dataset(tmp_path))["images/a.png"] == [("scratch", 10, 5, 30, 15)]


def test_keypoints_are_not_taken_for_a_polygon(tmp_path):
    write(export(tmp_path, "yolo") / "labels/a.txt", "1 0.5 0.5 0.5 0.5 0.1 0.1")
    write(tmp_path / "data.yaml", f"kpt_shape: [1, 2]\nnames: {NAMES}")
    assert contents(load_dataset(tmp_path))["images/a.png"] == [("scratch", 10, 5, 30, 15)]


def test_each_bad_line_is_named(tmp_path):
    faults = {
        "2 .5 .5 .1 .1": "class 2 has no name",
        "-1 .5 .5 .1 .1": "whole number",
        "0 20 10 8 8": "from 0 to 1, not 20",
        "0 0,5 0,5 0,1 0,1": "decimal points",
        "0 .5 .5 .1": "class x y width height",
        "0 .5 .5 .1 nan": "not 'nan'",
        "0 .1 .1 .2 .2 .3 .3 .4": "x, y pairs",
    }
    write(export(tmp_path, "yolo") / "labels/b.txt", "\n" + "\n".join(faults))
    lines = refusal(tmp_path).splitlines()[1:]
    for number, (line, cause) in enumerate(zip(lines, faults.values(), strict=True), 2):
        assert f"labels/b.txt:{number}: " in line
        assert cause in line


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("names: [pit\nnc: 2", "data.yaml:2: not valid YAML"),
        ("names: pit", "`names` must be a list"),
        ("names: " + "[" * 5000, "nested more than"),
    ],
    ids=["syntax", "type", "depth"],
)
def test_a_bad_data_yaml_is_the_only_complaint(tmp_path, content, cause):
    write(export(tmp_path, "yolo") / "data.yaml", content)
    (line,) = refusal(tmp_path).splitlines()[1:]
    assert cause in line
