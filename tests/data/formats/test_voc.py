import math

import pytest

from contreg_d2.data.dataset.folder import load_dataset
from tests.data.exports import (
    SAMPLES,
    contents,
    expected,
    export,
    refusal,
    split_names,
    voc,
    write,
    write_image,
    write_images,
)

BOX = "<bndbox><xmin>10</xmin><ymin>8</ymin><xmax>20.0</xmax><ymax> 12 </ymax></bndbox>"


def test_devkit_layout_with_masks_and_other_tasks_lists(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    write_images(root / "JPEGImages", SAMPLES)
    write_images(root / "SegmentationClass", SAMPLES)
    for sample in SAMPLES:
        write(root / f"Annotations/{sample.name[0]}.xml", voc(sample))
    lists = {
        "Main/trainval": "a\nb",
        "Main/val": "b",
        "Main/test": "c",
        "Main/pit_train": "c -1",
        "Layout/val": "a 1",
    }
    for name, content in lists.items():
        write(root / f"ImageSets/{name}.txt", content)
    dataset = load_dataset(tmp_path)
    assert contents(dataset) == expected(folder="VOCdevkit/VOC2012/JPEGImages/")
    assert split_names(dataset) == {"train": ["a.png"], "val": ["b.png"], "test": ["c.png"]}


@pytest.mark.parametrize("stated", ["a", "b.png", "D:\\old\\IMG_1.jpg", ""])
def test_the_files_own_name_beats_a_stale_one_inside(tmp_path, stated):
    write(export(tmp_path, "voc") / "labels/a.xml", voc(SAMPLES[0]).replace("a.png", stated))
    assert contents(load_dataset(tmp_path)) == expected()


def test_the_name_inside_serves_when_the_file_has_another(tmp_path):
    (export(tmp_path, "voc") / "labels/a.xml").rename(tmp_path / "labels/0001.xml")
    assert contents(load_dataset(tmp_path)) == expected()


def test_two_possible_images_are_refused(tmp_path):
    write(export(tmp_path, "voc") / "labels/a.xml", "<annotation/>")
    write_image(tmp_path / "images/a.jpg")
    assert "either images/a.jpg or images/a.png" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("inside", "box"),
    [
        (f"<part><name>rim</name>{BOX.replace('10', '15')}</part>{BOX}", (10, 8, 20, 12)),
        (
            f"{BOX}<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>",
            (13, 5, 17, 15),
        ),
        (
            f"<robndbox><cx>15</cx><cy>10</cy><w>10</w><h>4</h><angle>{math.pi / 2}</angle></robndbox>",
            (13, 5, 17, 15),
        ),
        ("<polygon><pt><x>3</x><y>9</y></pt><pt><x>7</x><y>2</y></pt></polygon>", (3, 2, 7, 9)),
    ],
)
def test_forms_of_an_object(tmp_path, inside, box):
    write_image(tmp_path / "a.png")
    write(
        tmp_path / "a.xml",
        f'<annotation xmlns="urn:x"><object>{inside}<name> pit </name></object></annotation>',
    )
    assert contents(load_dataset(tmp_path)) == {"a.png": [("pit", *box)]}


def test_faults_come_with_their_lines(tmp_path):
    labels = export(tmp_path, "voc") / "labels"
    write(labels / "a.xml", voc(SAMPLES[0]).replace(">12<", ">12,5<").replace("scratch", ""))
    write(labels / "b.xml", voc(SAMPLES[1]).replace("</bndbox>", ""))
    write(labels / "c.xml", '<!DOCTYPE annotation [<!ENTITY a "aa">]><annotation>&a;</annotation>')
    assert [line.strip() for line in refusal(tmp_path).splitlines()[1:]] == [
        "labels/a.xml:7: <xmax> must be a number, not '12,5'",
        "labels/a.xml:9: <name> must be a class name, not ''",
        "labels/b.xml:8: not valid XML: mismatched tag",
        "labels/c.xml: XML entity definitions are not allowed",
    ]
