import pytest

from contreg_d2.data.dataset.folder import load_dataset
from tests.data.exports import contents, note, refusal, write, write_image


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
    dataset = load_dataset(
        folder(tmp_path, point, point, {"label": "__ignore__", "points": [[1, 2], [5, 5]]})
    )
    assert contents(dataset) == {"a.png": []}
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
