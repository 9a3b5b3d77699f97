"""What a model labelled is not the truth until a person says so."""

import shutil

import numpy as np
import pytest

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.options import ReadOptions
from contreg_d2.errors import UserError
from contreg_d2.runtime.detections import Category, Detections
from contreg_d2.runtime.folders import OutputFolder
from contreg_d2.runtime.prelabels import SUFFIXES, LabelWriter
from tests.data.exports import SAMPLES, coco, contents, expected, export, note, refusal, write, write_image

CLASSES = [Category(1, "pit"), Category(2, "scratch")]
NEW = {"images/d.png": [("scratch", 10, 5, 30, 15)], "images/e.png": []}
ACCEPT = ReadOptions(accept_prelabels=True)


def label_writer(output, format, classes):
    with (folder := OutputFolder(output)).cleared([]):
        return LabelWriter(folder, format, classes)


def prelabel(root, format, output):
    """Two new images in `root`, and a model's labels for them. Returns the labels' folder."""
    writer = label_writer(output, format, CLASSES)
    found = Detections(np.array([[10.0, 5, 30, 15]]), np.array([0.9]), np.array([1]), CLASSES)
    for name, defects in (("d.png", found), ("e.png", found[:0])):
        writer.write(name, write_image(root / "images" / name), (20, 40, 1), defects)
    return output / "model_labelled"


@pytest.mark.parametrize("format", SUFFIXES)
@pytest.mark.parametrize("copied", [False, True])
def test_they_are_skipped_with_their_images_until_accepted(tmp_path, format, copied):
    root = export(tmp_path / "data", format)
    labels = prelabel(root, format, tmp_path / "out" if copied else root / "out")
    if copied:
        shutil.copytree(labels, root / labels.name)
    dataset = load_dataset(root)
    assert contents(dataset) == expected()
    assert "ACCEPT_PRELABELS" in note(dataset, "model-labelled")
    assert "2 (images/d.png, images/e.png)" in note(dataset, "only a model")
    assert contents(load_dataset(root, options=ACCEPT)) == expected() | NEW


@pytest.mark.parametrize(
    ("format", "mark", "saved"),
    [("voc", "<annotation>model-labelled</annotation>", ""), ("labelme", 'lled": true', 'lled": false')],
)
def test_the_mark_travels_with_a_file_until_a_person_removes_it(tmp_path, format, mark, saved):
    root = tmp_path / "data"
    shutil.copytree(prelabel(root, format, tmp_path / "out"), root / "labels")
    assert "ACCEPT_PRELABELS" in refusal(root)
    file = root / f"labels/d{SUFFIXES[format]}"
    write(file, file.read_text().replace(mark, saved))
    assert contents(load_dataset(root)) == {"images/d.png": NEW["images/d.png"]}


def test_predictions_alone_are_no_labels_even_when_accepted(tmp_path):
    write_image(tmp_path / "a.png")
    write(tmp_path / "predictions.json", coco(SAMPLES) | {"info": {"format_version": 1, "threshold": 0.3}})
    assert "never read as labels" in refusal(tmp_path, options=ACCEPT)


def test_another_programs_detections_are_noted(tmp_path):
    content = coco(SAMPLES)
    content["annotations"][0]["score"] = 0.4
    write(export(tmp_path, "coco") / "labels/a.json", content)
    assert "labels/a.json" in note(load_dataset(tmp_path), "scores")


@pytest.mark.parametrize("yaml", [False, True])
@pytest.mark.parametrize("rewritten", ["scratch\n", "scratch\npit\n", "dog\nperson\npit\nscratch\n"])
def test_a_rewritten_class_list_is_noticed(tmp_path, rewritten, yaml):
    root = tmp_path / "data"
    labels = prelabel(root, "yolo", tmp_path / "out")
    write(labels / "classes.txt", rewritten)
    with pytest.raises(UserError, match="LabelImg rewrote it"):
        label_writer(tmp_path / "out", "yolo", CLASSES[::-1])
    labels.rename(root / "labels")
    if yaml:
        write(root / "data.yaml", "names: [pit, scratch]")
    assert "class 0 is 'pit', but not so in labels/classes.txt" in refusal(root)


def test_classes_may_be_added_to_the_list(tmp_path):
    root = tmp_path / "data"
    write(prelabel(root, "yolo", tmp_path / "out") / "classes.txt", "\ufeffpit\r\nscratch\r\ndent\r\n")
    prelabel(root, "yolo", tmp_path / "out").rename(root / "labels")
    dataset = load_dataset(root)
    assert contents(dataset) == NEW
    assert not any("model_classes" in line for line in dataset.notes)


def test_a_data_set_that_numbers_its_classes_otherwise_is_noticed(tmp_path):
    prelabel(tmp_path / "data", "yolo", tmp_path / "out").rename(tmp_path / "data/labels")
    write(tmp_path / "data/data.yaml", "names: [scratch, pit]")
    assert "but not so in the data set's list" in refusal(tmp_path / "data")


def test_another_model_may_not_add_labels_even_if_the_list_was_deleted(tmp_path):
    (prelabel(tmp_path / "data", "yolo", tmp_path / "out") / "classes.txt").unlink()
    writer = label_writer(tmp_path / "out", "yolo", CLASSES[::-1])
    with pytest.raises(UserError, match="another model"):
        writer.write("f.png", tmp_path / "f.png", (20, 40, 1), Detections.none(CLASSES))
