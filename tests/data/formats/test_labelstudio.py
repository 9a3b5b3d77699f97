import base64
import io

import numpy as np
import pytest
from PIL import Image

from contreg_d2.data.dataset.folder import load_dataset
from tests.data.exports import contents, filled, note, records, refusal, task, write, write_image

RECTANGLE = {"x": 25, "y": 10, "width": 30, "height": 20}
PIT = {**RECTANGLE, "rectanglelabels": ["pit"]}
BOX = ("pit", 10, 2, 22, 6)


def folder(root, *tasks, names="a"):
    for name in names:
        write_image(root / f"images/{name}.png")
    write(root / "export.json", list(tasks))
    return root


def brush(marked, alpha=255):
    """Each pixel's RGBA as a run of three and a literal."""
    bits = f"{4 * marked.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    bits += "".join(f"100010{90:08b}000000{alpha * on:08b}" for on in marked.ravel().tolist())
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


def bitmask(marked, alpha=255):
    Image.fromarray(np.uint8(marked[:, :, None] * [0, 0, 0, alpha])).save(stream := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


@pytest.mark.parametrize("alpha", [255, 100, 1])
@pytest.mark.parametrize(("field", "encode"), [("rle", brush), ("imageDataURL", bitmask)])
def test_each_painted_stroke_is_a_defect_however_faint(tmp_path, field, encode, alpha):
    marked = np.zeros((20, 40), bool)
    marked[2:6, 10:22] = marked[15:, 30:] = True
    dataset = load_dataset(folder(tmp_path, task("a.png", {field: encode(marked, alpha), "labels": ["pit"]})))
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


def vertex(x, y, **fields):
    """From pixels."""
    return {"x": x * 2.5, "y": y * 5, **fields}


def vector(root, closed, *vertices):
    value = {"vertices": vertices, "closed": closed, "vectorlabels": ["cut"]}
    return records(load_dataset(folder(root, task("a.png", value))))["images/a.png"]


def test_a_closed_vector_is_a_polygon_that_follows_its_curves(tmp_path):
    start = vertex(10, 10, isBezier=True, controlPoint1=vertex(10, 10), controlPoint2=vertex(10, 2))
    end = vertex(30, 10, isBezier=True, controlPoint1=vertex(30, 2), controlPoint2=vertex(30, 10))
    record = vector(tmp_path, True, start, end, vertex(20, 18))
    np.testing.assert_allclose(record.boxes, [[10, 4, 30, 18]])  # a cubic gets 3/4 of the way to its handles
    assert filled(record.outlines[0])[5:16, 20].all()


def test_an_open_vector_is_a_line_that_may_branch(tmp_path):
    tips = [vertex(30, 2.5, id="b", prevPointId="a"), vertex(4.5, 18, id="c", prevPointId="a")]
    record = vector(tmp_path, False, vertex(4.5, 2.5, id="a", prevPointId=None), *tips)
    marked = filled(record.outlines[0])
    assert record.boxes.tolist() == [[4, 2, 30, 18]]
    assert marked[2, 5:30].all() and marked[3:18, 4].all() and not marked[4:, 6:].any()


@pytest.mark.parametrize(
    ("other", "kept"),
    [
        ({"x": 30, "y": 20, "width": 0.3, "keypointlabels": ["tip"]}, True),
        ({"text": ["deep"]}, True),
        ({"x": 90, "y": 90, "width": 0.3, "keypointlabels": ["pit"]}, False),
        ({"spline": [1, 2, 3], "splinelabels": ["cut"]}, False),
        ({"spline": [1, 2, 3]}, False),
        ({"brushlabels": ["cut"]}, False),
    ],
)
def test_a_region_that_gives_no_box_is_not_trained_as_good_surface(tmp_path, other, kept):
    dataset = load_dataset(folder(tmp_path, task("a.png", PIT, other), task("b.png", PIT), names="ab"))
    assert contents(dataset) == {"images/b.png": [BOX]} | ({"images/a.png": [BOX]} if kept else {})
    assert kept or "images/a.png" in note(dataset, "unknown kind")
    assert contents(load_dataset(tmp_path, saved_splits={"train": ["images/a.png"]})) == {
        "images/a.png": [BOX]
    }


def test_two_shapes_of_one_id_are_both_kept(tmp_path):
    both = task("a.png", PIT, {**PIT, "x": 60})
    for result in both["annotations"][0]["result"]:
        result["id"] = "same"
    assert contents(load_dataset(folder(tmp_path, both))) == {"images/a.png": [BOX, ("pit", 24, 2, 36, 6)]}


def row(name, **tags):
    """JSON-MIN, in Label Studio's order."""
    return {"image": f"{name}.png", "lot": "A17", "id": 1, **tags, "annotator": 1, "annotation_id": 1}


def test_json_min_lists_a_region_under_each_of_its_tags(tmp_path):
    other = {**RECTANGLE, "x": 60}
    kinds = [{**other, "labels": ["cut"]}, {**RECTANGLE, "labels": ["pit"]}]
    dataset = load_dataset(folder(tmp_path, row("a", box=[RECTANGLE, other], kind=kinds)))
    assert contents(dataset) == {"images/a.png": [BOX, ("cut", 24, 2, 36, 6)]}


@pytest.mark.parametrize("verdict", ["Defective", "crack", ["OK", "dent"], {"choices": ["dent", "crack"]}])
@pytest.mark.parametrize("resorted", [False, True])
def test_a_choice_in_json_min_counts_under_any_name(tmp_path, verdict, resorted):
    rows = [row("a", label=[PIT]), row("b", decision=verdict), row("c", decision="OK"), row("d")]
    if resorted:  # data and tags can then not be told apart
        rows = [{key: each[key] for key in sorted(each) if key != "lot"} for each in rows]
    dataset = load_dataset(folder(tmp_path, *rows, names="abcd"))
    assert contents(dataset) == {"images/a.png": [BOX], "images/c.png": [], "images/d.png": []}


def several(data, *places):
    content = task("", *[PIT] * len(places)) | {"data": data}
    for result, place in zip(content["annotations"][0]["result"], places, strict=True):
        result |= place
    return content


def test_a_region_lies_on_the_image_that_it_names(tmp_path):
    tasks = [
        several({"image": "a.png", "side": "b.png"}, {"to_name": "side"}),
        several({"image": "a.png", "side": "c.png"}),
        several({"views": ["d.png", "e.png"]}, {"to_name": "pictures", "item_index": 1}),
        several({"url": "/data/upload/1/0a1b2c3d-f.png", "original": "f.png"}, {"to_name": "picture"}),
    ]
    boxes = contents(load_dataset(folder(tmp_path, *tasks, names="abcdef")))
    assert boxes == {f"images/{name}.png": [BOX] * (name in "bef") for name in "bcdef"}


@pytest.mark.parametrize(
    "content",
    [
        several({"top": "a.png", "side": "b.png"}, {"to_name": "second"}),
        several({"views": ["a.png", "b.png"]}, {"to_name": "views"}),
        row("a", side="b.png", label=[PIT]),
    ],
)
def test_a_region_that_could_lie_on_either_image_is_refused(tmp_path, content):
    assert "task [0]: has several images" in refusal(folder(tmp_path, content, names="ab"))


def test_an_upload_is_traced_to_the_file_that_it_was(tmp_path):
    tasks = [task("lot_a_1.png", PIT), task("Öl_2.png")]
    dataset = load_dataset(folder(tmp_path, *tasks, names=["lot_a (1)", "Öl #2"]))
    assert contents(dataset) == {"images/lot_a (1).png": [BOX], "images/Öl #2.png": []}
    write_image(tmp_path / "images/lot_a_1.png")
    assert "lot_a (1).png or lot_a_1.png" in refusal(tmp_path)


def test_two_uploads_of_one_name_need_the_files_that_label_studio_stored(tmp_path):
    second = task("a.png") | {"data": {"image": "/data/upload/3/ffffffff-a.png"}}
    dataset = load_dataset(folder(tmp_path, task("a.png", PIT), second, task("b.png", PIT), names="ab"))
    assert contents(dataset) == {"images/b.png": [BOX]}
    assert "0a1b2c3d-a.png and /data/upload/3/ffffffff-a.png" in note(dataset, "one name")
    boxes = contents(
        load_dataset(folder(tmp_path, task("a.png", PIT), second, names=["0a1b2c3d-a", "ffffffff-a"]))
    )
    assert boxes == {"images/0a1b2c3d-a.png": [BOX], "images/ffffffff-a.png": []}


@pytest.mark.parametrize(
    ("address", "cause"),
    [(bitmask(np.eye(20, 40))[:90], "no whole PNG"), ("x", "no whole PNG"), (bitmask(np.eye(9)), "40 × 20")],
    ids=["cut", "text", "size"],
)
def test_a_bad_bitmask_is_refused(tmp_path, address, cause):
    assert cause in refusal(
        folder(tmp_path, task("a.png", {"imageDataURL": address, "bitmasklabels": ["pit"]}))
    )
