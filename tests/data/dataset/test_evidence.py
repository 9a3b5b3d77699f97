"""No image is taken for a good part on a guess."""

import pytest

from contreg_d2.data.dataset.coco_export import to_coco
from contreg_d2.data.dataset.folder import load_dataset
from tests.data.exports import (
    FORMATS,
    SAMPLES,
    Sample,
    coco,
    contents,
    expected,
    export,
    labelme,
    note,
    refusal,
    split_names,
    voc,
    write,
    write_image,
    write_mask,
)

LINE = "0 0.25 0.25 0.25 0.25\n"
DEFECTIVE = Sample("d.png", [("pit", 1, 1, 5, 5)])


def yolo_project(root, val="val"):
    for split in ("train", "val"):
        for number in range(3):
            write_image(root / f"images/{split}/{split}{number}.png")
            write(root / f"labels/{split}/{split}{number}.txt", LINE)
    write(root / "data.yaml", f"train: images/train\nval: images/{val}\nnames: [pit]")
    return root


@pytest.mark.parametrize("folder", ["images/train/unlabelled", "images/train/day2", "good/NG", "not_good"])
def test_a_folder_without_any_label_is_left_out(tmp_path, folder):
    write_image(yolo_project(tmp_path) / folder / "x.png")
    dataset = load_dataset(tmp_path)
    assert len(contents(dataset)) == 6
    assert f"{folder}/x.png" in note(dataset, "left out")


def test_a_stopped_run_keeps_the_images_that_it_began_with(tmp_path):
    saved = {
        split: [r.name for r in own] for split, own in load_dataset(yolo_project(tmp_path)).splits.items()
    }
    saved["train"].append("images/train/z/x.png")
    write_image(tmp_path / saved["train"][-1])
    dataset = load_dataset(tmp_path, saved_splits=saved)
    assert [record.name for record in dataset.splits["train"]] == saved["train"]
    assert "z/x.png" in note(dataset, "saved splits kept")


@pytest.mark.parametrize(
    ("folder", "split"),
    [("good", "train"), ("OK_parts", "train"), ("images/val/good", "val"), ("good/val", "val")],
)
def test_a_folder_that_is_called_good_is_used(tmp_path, folder, split):
    write_image(yolo_project(tmp_path) / folder / "x.png")
    dataset = load_dataset(tmp_path)
    assert "x.png" in split_names(dataset)[split]
    assert dataset.defect_free == {f"{folder}/x.png": "its folder's name says so"}
    assert not [line for line in dataset.notes if "left out" in line]


@pytest.mark.parametrize("format", FORMATS)
def test_in_every_format(tmp_path, format):
    write_image(export(tmp_path, format) / "good/x.png")
    reasons = {"images/c.png": "its label marks nothing", "good/x.png": "its folder's name says so"}
    assert load_dataset(tmp_path).defect_free == reasons


def test_a_split_folder_that_the_yaml_misnames_is_read(tmp_path):
    dataset = load_dataset(yolo_project(tmp_path, val="valid"))
    assert split_names(dataset)["val"] == ["val0.png", "val1.png", "val2.png"]
    assert note(dataset, "put in val by their folder")


@pytest.mark.parametrize(
    ("format", "file", "content"),
    [
        ("voc", "labels/d.txt", LINE),
        ("yolo", "labels/d.xml", voc(DEFECTIVE)),
        ("yolo", "labels/d.xml", "<annotation><object>"),
        ("voc", "images/d.json", labelme(DEFECTIVE)),
        ("labelme", "more.json", coco([DEFECTIVE])),
        ("voc", "images/d.csv", "pit;1;1;5;5"),
        ("yolo", "day2/3fa1-d.txt", LINE),
        ("voc", "images/d_mask.png", None),
        ("yolo", "labels/d.txt.bak", LINE),
        ("yolo", "labels/d", LINE),
        ("voc", "masks/d.npy", "NUMPY"),
        ("voc", "labels.csv", "filename,class,xmin,ymin,xmax,ymax\nd.png,pit,1,1,5,5"),
        ("yolo", "via.json", {"d.png312": {"filename": "d.png", "regions": [{}]}}),
    ],
)
def test_an_unused_label_is_named_and_its_image_left_out(tmp_path, format, file, content):
    for name in "de":
        write_image(export(tmp_path, format) / f"images/{name}.png")
    write(tmp_path / file, content) if content else write_mask(tmp_path / file, (255, 1, 1, 5, 5))
    dataset = load_dataset(tmp_path, format=format)
    assert contents(dataset) == expected() | {"images/e.png": []}
    assert dataset.defect_free["images/e.png"] == "no label, among labelled images"
    assert note(dataset, file)
    assert "left out" in note(dataset, "images/d.png")


def test_a_label_that_could_be_anyones_casts_doubt_on_all_unlabelled_images(tmp_path):
    write_image(export(tmp_path, "yolo") / "images/d.png")
    write(tmp_path / "day2/frame17.txt", LINE)
    assert contents(load_dataset(tmp_path)) == expected()


def test_metadata_beside_every_image_is_no_label(tmp_path):
    write_image(export(tmp_path, "voc") / "images/d.png")
    for name in "abcd":
        write(tmp_path / f"images/{name}.json", {"exposure": 3})
    assert contents(load_dataset(tmp_path)) == expected() | {"images/d.png": []}


@pytest.mark.parametrize("format", ["coco", "voc"])
@pytest.mark.parametrize("file", ["predictions.json", "old/renamed.json", "scored/ground_truth.json"])
def test_our_own_outputs_are_not_truth(tmp_path, format, file):
    dataset = load_dataset(export(tmp_path, format))
    predictions = coco([Sample("c.png", SAMPLES[0].boxes)]) | {
        "info": {"format_version": 1, "threshold": 0.3}
    }
    write(
        tmp_path / file,
        to_coco(dataset.splits["train"], dataset.categories) if "truth" in file else predictions,
    )
    dataset = load_dataset(tmp_path)
    assert contents(dataset) == expected()
    assert file in note(dataset, "this program wrote")


@pytest.mark.parametrize("text", ["images/d.png\n", "a.png,1\nb.png,1\nc.png,2\nd.png,2"])
def test_a_list_or_an_index_of_images_is_no_label(tmp_path, text):
    write_image(export(tmp_path, "voc") / "images/d.png")
    write(tmp_path / "shots.csv", text)
    assert "images/d.png" in load_dataset(tmp_path).defect_free


def test_files_of_unknown_kinds_are_named(tmp_path):
    for file in ("images/x.heic", "batch2.zip", "README.md", "LICENSE", "labels.cache"):
        write(export(tmp_path, "voc") / file, "x")
    assert note(load_dataset(tmp_path), "no known kind").endswith("2 (batch2.zip, images/x.heic)")


@pytest.mark.parametrize(
    ("folder", "kept"),
    [("NG", False), ("bad_parts", False), ("Pit", False), ("day1", True), ("defects", True)],
)
def test_a_folders_name_can_speak_against_its_unlabelled_images(tmp_path, folder, kept):
    for name in "de":
        write_image(tmp_path / folder / f"{name}.png")
    write(tmp_path / folder / "d.xml", voc(DEFECTIVE))
    assert (f"{folder}/e.png" in contents(load_dataset(tmp_path))) == kept


def test_a_listed_split_without_any_label_is_withheld(tmp_path):
    write_image(export(tmp_path, "yolo") / "images/d.png")
    write(tmp_path / "train.txt", "a\nb\nc")
    write(tmp_path / "test.txt", "d")
    assert "images/d.png" in note(load_dataset(tmp_path), "left out because nothing in their split")


def test_unfinished_labelling_is_suspected(tmp_path):
    for name in "defg":
        write_image(export(tmp_path, "yolo") / f"images/{name}.png")
    assert note(load_dataset(tmp_path), "unfinished").startswith("4 images")


def test_boxes_under_other_tags_do_not_make_an_empty_label(tmp_path):
    write_image(export(tmp_path, "voc") / "images/d.png")
    write(tmp_path / "labels/d.xml", voc(DEFECTIVE).replace("object>", "item>"))
    assert "lies in no <object>" in refusal(tmp_path)
