import numpy as np
import pytest

from contreg_d2.data.dataset.folder import load_dataset
from tests.data.exports import contents, note, refusal, task, write, write_image

RECTANGLE = {"x": 25, "y": 10, "width": 30, "height": 20}
PIT = {**RECTANGLE, "rectanglelabels": ["pit"]}
BOX = ("pit", 10, 2, 22, 6)


def folder(root, *tasks, names="a"):
    for name in names:
        write_image(root / f"images/{name}.png")
    write(root / "export.json", list(tasks))
    return root


def brush(marked):
    """Each pixel's RGBA as a run of three and a literal."""
    bits = f"{4 * marked.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    bits += "".join(f"100010{90:08b}000000{255 * on:08b}" for on in marked.ravel().tolist())
    return np.packbits([int(bit) for bit in bits]).tolist()


@pytest.mark.parametrize(
    ("value", "box"),
    [
        (PIT, BOX[1:]),
        ({**PIT, "rotation": 90}, (6, 2, 10, 14)),
        ({"x": 50, "y": 50, "radiusX": 10, "radiusY": 10, "ellipselabels": ["pit"]}, (16, 8, 24, 12)),
    ],
)
def test_shapes(tmp_path, value, box):
    assert contents(load_dataset(folder(tmp_path, task("a.png", value)))) == {"images/a.png": [("pit", *box)]}


def test_each_stroke_of_a_brush_is_a_defect(tmp_path):
    marked = np.zeros((20, 40), bool)
    marked[2:6, 10:22] = marked[15:, 30:] = True
    dataset = load_dataset(folder(tmp_path, task("a.png", {"rle": brush(marked), "brushlabels": ["pit"]})))
    assert contents(dataset) == {"images/a.png": [BOX, ("pit", 30, 15, 40, 20)]}


def test_json_min_and_a_label_apart_from_its_shape(tmp_path):
    row = {"img": "/data/local-files/?d=line%201/a.png", "label": [PIT], "annotation_id": 4}
    assert contents(load_dataset(folder(tmp_path, row))) == {"images/a.png": [BOX]}
    apart = task("a.png", RECTANGLE, {**RECTANGLE, "labels": ["pit"]}, {**RECTANGLE, "choices": ["deep"]})
    for result in apart["annotations"][0]["result"]:
        result["id"] = "same"
    assert contents(load_dataset(folder(tmp_path, apart))) == {"images/a.png": [BOX]}


def test_only_a_submitted_annotation_shows_an_image_to_be_good(tmp_path):
    predicted, skipped = task("d.png", PIT), task("e.png")
    predicted["predictions"], predicted["annotations"] = predicted["annotations"], []
    skipped["annotations"][0]["was_cancelled"] = True
    tasks = [task("a.png", PIT), task("b.png"), task("c.png", {"choices": ["No defect"]}), predicted, skipped]
    dataset = load_dataset(folder(tmp_path, *tasks, task("f.png", {"choices": ["NG"]}), names="abcdefg"))
    assert contents(dataset) == {"images/a.png": [BOX], "images/b.png": [], "images/c.png": []}
    assert "2 (images/d.png, images/e.png)" in note(dataset, "skipped")


@pytest.mark.parametrize("mark", [{"ground_truth": True}, {"updated_at": "2025-03-01T10:00:00Z"}])
def test_of_several_annotations_the_ground_truth_or_newest_counts(tmp_path, mark):
    both = task("a.png", PIT)
    both["annotations"][0] |= mark
    both["annotations"].append({"result": [], "updated_at": "2025-01-01T10:00:00Z"})
    dataset = load_dataset(folder(tmp_path, both))
    assert contents(dataset) == {"images/a.png": [BOX]}
    assert note(dataset, "several annotations")


def test_faults_are_named_by_task(tmp_path):
    cut = {"rle": brush(np.ones((20, 40), bool))[:50], "brushlabels": ["pit"]}
    message = refusal(
        folder(tmp_path, task("a.png", RECTANGLE), task("b.png", cut), task("z.png"), names="ab")
    )
    for words in (
        "[0]: a shape has no label",
        "[1]: a brush's rle is cut short",
        "[2]: the image 0a1b2c3d-z",
    ):
        assert f"export.json: task {words}" in message
