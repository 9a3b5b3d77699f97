import numpy as np
import pytest

from contreg_d2.data.dataset.folder import load_dataset
from tests.data.exports import contents, cvat, export, filled, note, records, refusal, write, write_image


def folder(root, *shapes):
    """An image for each text."""
    for number in range(len(shapes)):
        write_image(root / f"images/{number}.png")
    images = {f'name="{number}.png" width="40" height="20"': text for number, text in enumerate(shapes)}
    write(root / "annotations.xml", cvat(images))
    return root


@pytest.mark.parametrize(
    ("shape", "box", "area"),
    [
        ('<box label="pit" xtl="4" ytl="8" xbr="16" ybr="12" rotation="90.00"/>', (8, 4, 12, 16), 48),
        ('<ellipse label="pit" cx="20" cy="10" rx="8" ry="4" rotation="90"/>', (16, 2, 24, 18), 100),
        ('<polyline label="pit" points="5,9.5;30,9.5"/>', (5, 9, 30, 10), 25),
        ('<mask label="pit" rle="1, 2, 1, 1, 1" left="7" top="3" width="3" height="2"/>', (8, 3, 10, 5), 3),
    ],
)
def test_shapes(tmp_path, shape, box, area):
    dataset = load_dataset(folder(tmp_path, shape))
    assert contents(dataset) == {"images/0.png": [("pit", *box)]}
    assert filled(records(dataset)["images/0.png"].outlines[0]).sum() == pytest.approx(area, rel=0.05)


def test_a_turn_is_clockwise(tmp_path):
    shape = '<box label="cut" xtl="10" ytl="9" xbr="30" ybr="11" rotation="45"/>'
    rows, columns = np.nonzero(
        filled(records(load_dataset(folder(tmp_path, shape)))["images/0.png"].outlines[0])
    )
    assert np.corrcoef(rows, columns)[0, 1] > 0.9


def test_groups_tags_and_images_without_shapes(tmp_path):
    part = '<box label="cut" xtl="{}" ytl="2" xbr="{}" ybr="5" group_id="1"/>'
    shapes = [part.format(1, 3) + part.format(8, 9), "", '<tag label="OK"/>', '<tag label="cut"/>']
    dataset = load_dataset(folder(tmp_path, *shapes, '<points label="pit" points="1,2"/>'))
    assert contents(dataset) == {
        "images/0.png": [("cut", 1, 2, 9, 5)],
        "images/1.png": [],
        "images/2.png": [],
    }
    assert "1 (images/3.png)" in note(dataset, "outlines an area")
    assert "1 (images/4.png)" in note(dataset, "a point outside")


def test_a_mark_without_a_box_is_not_trained_as_good_surface(tmp_path):
    box = '<box label="cut" xtl="1" ytl="2" xbr="9" ybr="5"/>'
    marks = [
        '<skeleton label="cut"><points label="tip" points="2,3"/></skeleton><tag label="dark"/>',
        '<points label="pit" points="2,3;30,15"/>',
        '<cuboid label="dent"/>',
    ]
    dataset = load_dataset(folder(tmp_path, *(box + mark for mark in marks)))
    assert contents(dataset) == {"images/0.png": [("cut", 1, 2, 9, 5)]}


def test_the_subsets_of_a_project_are_its_splits(tmp_path):
    subsets = {"Train": "train", "Validation": "val", "Test": "test"}
    for subset in subsets:
        write_image(tmp_path / f"images/{subset}/a.png")
    write(tmp_path / "annotations.xml", cvat({f'name="a.png" subset="{subset}"': "" for subset in subsets}))
    found = {split: record.name for split, (record,) in load_dataset(tmp_path).splits.items()}
    assert found == {split: f"images/{subset}/a.png" for subset, split in subsets.items()}
    (tmp_path / "images/Test/a.png").unlink()
    assert "the image a.png is missing" in refusal(tmp_path)


def test_faults_are_named_by_line(tmp_path):
    huge = '<mask label="a" rle="1" left="0" top="0" width="999999" height="999999"/>\n'
    short = '<mask label="a" rle="1, 2" left="0" top="0" width="3" height="2"/>\n'
    message = refusal(folder(tmp_path, '<box label="a" xtl="1"/>\n' + huge + short))
    for words in (":5: ytl of a <box> is missing", ":6: a mask must have", ":7: a mask's run lengths"):
        assert f"annotations.xml{words}" in message
    write(tmp_path / "annotations.xml", '<annotations><track id="0"></track></annotations>')
    assert "CVAT for images" in refusal(tmp_path)


def test_beside_a_coco_export_it_is_named_and_not_read(tmp_path):
    write(export(tmp_path, "coco") / "annotations.xml", cvat({'name="a.png"': ""}))
    assert "annotations.xml" in note(load_dataset(tmp_path), "format is cvat")


def test_an_emptied_export_is_named(tmp_path):
    write_image(tmp_path / "a.png")
    write(tmp_path / "annotations.xml", "")
    assert "annotations.xml:1: not valid XML" in refusal(tmp_path)
