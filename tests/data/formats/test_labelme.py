import base64

import pytest

from contreg_d2.data.dataset.folder import load_dataset
from tests.data.exports import contents, note, records, refusal, write, write_image


def folder(root, *shapes):
    write_image(root / "a.png")
    write(root / "a.json", {"imageData": "A" * 100_000, "imagePath": "a.png", "shapes": list(shapes)})
    return root


@pytest.mark.parametrize(
    ("kind", "points", "box"),
    [
        ("polygon", [[5, 9], [9, 2], [14, 6]], (5, 2, 14, 9)),
        (None, [[5, 9], [9, 2], [14, 6]], (5, 2, 14, 9)),
        ("rectangle", [[14, 2], [5, 9]], (5, 2, 14, 9)),
        ("rectangle", [[5, 2], [14, 2], [14, 9], [5, 9]], (5, 2, 14, 9)),
        ("mask", [[5, 2], [14, 9]], (5, 2, 14, 9)),
        ("circle", [[10, 10], [13, 14]], (5, 5, 15, 15)),
        ("linestrip", [[5, 9], [9, 2], [14, 6]], (5, 2, 14, 9)),
        ("line", [[5, 9], [30, 9]], (5, 8.5, 30, 9.5)),
    ],
)
def test_shapes_become_boxes(tmp_path, kind, points, box):
    dataset = load_dataset(folder(tmp_path, {"label": "pit", "shape_type": kind, "points": points}))
    assert contents(dataset) == {"a.png": [("pit", *box)]}


def test_points_and_ignored_regions_are_dropped_and_counted(tmp_path):
    point = {"label": "pit", "shape_type": "point", "points": [[1, 2]]}
    write_image(tmp_path / "b.png")
    write(tmp_path / "b.json", {"shapes": [], "flags": {"OK": True, "NG": False}})
    write_image(tmp_path / "c.png")
    write(tmp_path / "c.json", {"shapes": [], "flags": {"OK": False, "NG": True}})
    dataset = load_dataset(
        folder(tmp_path, point, point, {"label": "__ignore__", "points": [[1, 2], [5, 5]]})
    )
    assert contents(dataset) == {"b.png": []}
    assert ": 2 (a.png, c.png)" in note(dataset, "left out")
    assert ": 2 (a.json)" in note(dataset, "no extent")
    assert ": 1 (a.json)" in note(dataset, "__ignore__")


def test_each_bad_shape_is_named(tmp_path):
    shapes = [
        {"points": [[1, 2]]},
        {"label": "a", "points": [[1, 2, 3]]},
        {"label": "a", "points": [["x", 1]]},
    ]
    message = refusal(folder(tmp_path, *shapes))
    for words in ("shapes[0]: label is missing", "shapes[1]: points must be", "shapes[2]: each value"):
        assert f"a.json: {words}" in message


def test_the_shapes_of_a_group_and_class_are_one_defect(tmp_path):
    parts = [("cut", 0, 4), ("cut", 0, 30), ("pit", 0, 20), ("cut", None, 12), ("cut", None, 16)]
    shapes = [{"label": n, "group_id": g, "points": [[x, 2], [x + 3, 2], [x, 6]]} for n, g, x in parts]
    dataset = load_dataset(folder(tmp_path, *shapes))
    assert [box[1::2] for box in contents(dataset)["a.png"]] == [(4, 33), (20, 23), (12, 15), (16, 19)]
    assert [len(outline) for outline in dataset.splits["train"][0].outlines] == [2, 1, 1, 1]


def test_embedded_images_are_read_without_touching_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    pixels = {}
    for split in ("day1", "day2"):
        pixels[f"{split}/a.png"] = write_image(tmp_path / split / "a.png").read_bytes()
        data = base64.b64encode(pixels[f"{split}/a.png"]).decode()
        write(tmp_path / "set" / split / "a.json", {"shapes": [], "imagePath": "a.png", "imageData": data})
    before = sorted((tmp_path / "set").rglob("*"))
    assert {
        name: r.path.read_bytes() for name, r in records(load_dataset(tmp_path / "set")).items()
    } == pixels
    assert sorted((tmp_path / "set").rglob("*")) == before
    write(tmp_path / "set/b.json", {"shapes": [], "imageData": "A"})
    assert "b.json: its image is missing, and imageData" in refusal(tmp_path / "set")


def test_a_point_beside_the_shapes_is_not_trained_as_good_surface(tmp_path):
    box = {"label": "pit", "shape_type": "rectangle", "points": [[14, 9], [5, 2]]}
    inside, outside = ({"label": "pit", "shape_type": "point", "points": [[x, 4]]} for x in (6, 30))
    assert contents(load_dataset(folder(tmp_path, box, inside))) == {"a.png": [("pit", 5, 2, 14, 9)]}
    write_image(tmp_path / "b.png")
    write(tmp_path / "b.json", {"shapes": [box]})
    dataset = load_dataset(folder(tmp_path, box, outside))
    assert list(contents(dataset)) == ["b.png"]
    assert "a.png" in note(dataset, "left out because they have a point outside every box")


def test_a_point_shape_without_coordinates_makes_no_good_part(tmp_path):
    assert "no images to use" in refusal(
        folder(tmp_path, {"label": "pit", "shape_type": "point", "points": []})
    )
