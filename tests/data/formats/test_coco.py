import pytest

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.records import Category
from tests.data.exports import (
    SAMPLES,
    Sample,
    coco,
    contents,
    expected,
    note,
    refusal,
    split_names,
    write,
    write_images,
)


def folder(root, content):
    write_images(root / "images", SAMPLES)
    write(root / "result.json", content)
    return root


def records(dataset):
    return sorted((record for split in dataset.splits.values() for record in split), key=lambda r: r.name)


def test_ids_with_gaps_and_a_real_class_0_are_kept(tmp_path):
    dataset = load_dataset(folder(tmp_path, coco(SAMPLES, {"scratch": 7, "pit": 0, "unused": 9})))
    assert dataset.categories == [Category(0, "pit"), Category(7, "scratch"), Category(9, "unused")]
    assert records(dataset)[0].classes.tolist() == [0, 1]


@pytest.mark.parametrize("parent", ["defects", "pit"])
def test_roboflow_layout_and_its_dummy_parent(tmp_path, parent):
    content = coco(SAMPLES)
    content["categories"] = [
        {"id": 0, "name": parent, "supercategory": "none"},
        *({**category, "supercategory": parent} for category in content["categories"]),
    ]
    for split in ("train", "valid", "test"):
        write_images(tmp_path / split, SAMPLES)
        write(tmp_path / split / "_annotations.coco.json", content)
    dataset = load_dataset(tmp_path)
    assert dataset.categories == [Category(1, "pit"), Category(2, "scratch")]
    assert [record.name for record in dataset.splits["val"]] == ["valid/a.png", "valid/b.png", "valid/c.png"]
    assert dataset.notes == []


def two_splits(root):
    for split, ids in (
        ("Train", {"pit": 1, "scratch": 2}),
        ("Validation", {"scratch": 1, "dent": 2, "pit": 3}),
    ):
        write_images(root / "images" / split, SAMPLES)
        write(root / f"annotations/instances_{split}.json", coco(SAMPLES, ids))
    return root


def test_cvat_subsets_that_number_classes_differently_are_matched_by_name(tmp_path):
    write(tmp_path / "annotations/captions_Train.json", {"images": [], "annotations": [{"image_id": 1}]})
    dataset = load_dataset(two_splits(tmp_path))
    assert dataset.categories == [Category(1, "pit"), Category(2, "scratch"), Category(4, "dent")]
    assert contents(dataset) == expected(folder="images/Train/") | expected(folder="images/Validation/")
    assert "pit is 1" in note(dataset, "matched by name")


def test_a_namesake_in_another_split_does_not_replace_a_missing_image(tmp_path):
    (two_splits(tmp_path) / "images/Validation/b.png").unlink()
    assert "instances_Validation.json: the image b.png is missing" in refusal(tmp_path)


def test_a_file_of_everything_gives_way_to_the_split_files(tmp_path):
    write(tmp_path / "train.json", coco(SAMPLES[:1]))
    write(tmp_path / "val.json", coco(SAMPLES[1:]))
    dataset = load_dataset(folder(tmp_path, coco(SAMPLES)))
    assert split_names(dataset) == {"train": ["a.png"], "val": ["b.png", "c.png"], "test": []}
    assert "result.json" in note(dataset, "ignored")


def test_two_versions_of_the_labels_are_refused(tmp_path):
    write(tmp_path / "result_old.json", coco(SAMPLES))
    assert "labelled twice, in result.json and result_old.json" in refusal(folder(tmp_path, coco(SAMPLES)))


@pytest.mark.parametrize(
    "prefix",
    ["images/", "images\\", "C:\\Users\\qa\\set\\", "/data/upload/3/", "/data/local-files/?d=my%20set%2F"],
)
def test_paths_from_other_machines(tmp_path, prefix):
    content = coco(SAMPLES)
    for image in content["images"]:
        image["file_name"] = prefix + image["file_name"]
    assert contents(load_dataset(folder(tmp_path, content))) == expected()


@pytest.mark.parametrize(
    ("ids", "kept"),
    [(["a_1", "007", "7"], ["a_1", "007", "7"]), ([0, 9.0, 5], [0, 9, 5]), (["x", 7, "7"], ["x", "7", "8"])],
)
def test_image_ids_are_opaque_and_of_one_type(tmp_path, ids, kept):
    content = coco(SAMPLES)
    for item, key in [
        *((i, "id") for i in content["images"]),
        *((a, "image_id") for a in content["annotations"]),
    ]:
        item[key] = ids[item[key] - 1]
    dataset = load_dataset(folder(tmp_path, content), saved_splits={"train": list(expected())})
    assert [record.id for record in records(dataset)] == kept
    assert contents(dataset) == expected()


def test_two_images_with_one_id_are_both_named(tmp_path):
    content = coco(SAMPLES)
    content["images"][2]["id"] = 1
    assert "a.png and c.png have the same id, 1" in refusal(folder(tmp_path, content))


@pytest.mark.parametrize(
    ("fields", "box"),
    [
        ({"segmentation": [[]]}, (4, 2, 12, 10)),
        ({"segmentation": {"counts": "PP1", "size": [20, 40]}}, (4, 2, 12, 10)),
        ({"segmentation": [[0, 0, 1, 0, 1, 1]]}, (4, 2, 12, 10)),
        ({"segmentation": [[4, 2, 11, 2, 11, 9]]}, (4, 2, 12, 10)),
        ({"segmentation": [[20, 2, 30, 2, 30, 9]]}, (20, 2, 30, 9)),
        ({"bbox": [], "segmentation": [[1, 2, 3, 2, 3, 4], [7, 7, 9, 7, 9, 8]]}, (1, 2, 9, 8)),
        ({"bbox": ["4", "2", "8", "8"], "image_id": "1", "category_id": "1"}, (4, 2, 12, 10)),
        ({"bbox": [4, 2, 12, 10], "bbox_mode": 0}, (4, 2, 12, 10)),
        ({"bbox": [10, 8, 10, 4], "attributes": {"rotation": 90.0}}, (13, 5, 17, 15)),
    ],
)
def test_forms_of_an_annotation(tmp_path, fields, box):
    content = coco(SAMPLES)
    content["annotations"][0] |= fields
    assert contents(load_dataset(folder(tmp_path, content)))["images/a.png"][0] == ("pit", *box)


def test_a_placeholder_polygon_moves_no_box(tmp_path):
    content = coco(SAMPLES)
    for annotation in content["annotations"]:
        annotation["segmentation"] = [[0, 0, 40, 0, 40, 20]]
    assert contents(load_dataset(folder(tmp_path, content))) == expected()


def test_crowds_are_flagged_and_many_boxes_are_kept(tmp_path):
    content = coco([Sample("a.png", [("pit", i / 5, 0, i / 5 + 2, 2) for i in range(150)])])
    content["annotations"][1]["iscrowd"] = 1
    dataset = load_dataset(folder(tmp_path, content))
    assert records(dataset)[0].crowd.tolist() == [index == 1 for index in range(150)]
    assert ": 2 (" in note(dataset, "no annotation file lists them")


def test_each_bad_annotation_is_named(tmp_path):
    content = coco(SAMPLES)
    good = content["annotations"][0]
    faults = [
        {"image_id": 9},
        {"category_id": 9},
        {"bbox": [1, 2]},
        {"bbox": [1, 2, 3, float("nan")]},
        {"bbox": None},
    ]
    content["annotations"] = [*(good | fault for fault in faults), "box"]
    lines = refusal(folder(tmp_path, content)).splitlines()[1:]
    causes = [
        "image_id 9",
        "category_id 9",
        "[x, y, width, height]",
        "not nan",
        "bbox is missing",
        "not 'box'",
    ]
    for index, (line, cause) in enumerate(zip(lines, causes, strict=True)):
        assert f"result.json: annotations[{index}]" in line
        assert cause in line


def test_a_syntax_error_has_its_line(tmp_path):
    assert "result.json:2: not valid JSON" in refusal(folder(tmp_path, '{"images": [],\n"annotations": [,]}'))
