import codecs
import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.runtime.imaging.images import read_image
from tests.data.exports import (
    FORMATS,
    SAMPLES,
    Sample,
    contents,
    expected,
    export,
    note,
    refusal,
    split_names,
    voc,
    write,
    write_image,
)

every_format = pytest.mark.parametrize("format", FORMATS)


@st.composite
def samples(draw):
    def span(limit):
        return sorted(draw(st.lists(st.integers(0, 4 * limit), min_size=2, max_size=2, unique=True)))

    result = []
    for index in range(draw(st.integers(1, 7))):
        width, height = draw(st.integers(8, 48)), draw(st.integers(8, 48))
        boxes = []
        for _ in range(draw(st.integers(index == 0, 3))):
            (x0, x1), (y0, y1) = span(width), span(height)
            name = draw(st.sampled_from(["<b>x</b>", "=1+1", "oil spot", "rayé", "긁힘"]))
            boxes.append((name, x0 / 4, y0 / 4, x1 / 4, y1 / 4))
        stem = draw(st.sampled_from(["a", "part 7.v2", "불량", "é&"]))
        suffix = draw(st.sampled_from([".png", ".JPG", ".bmp", ".tif"]))
        result.append(Sample(f"{stem}{index}{suffix}", boxes, (width, height)))
    return result


@given(samples())
def test_all_formats_give_the_same_records(tmp_path_factory, samples):
    root = tmp_path_factory.mktemp("formats")
    datasets = {format: load_dataset(export(root / format / "set", format, samples)) for format in FORMATS}
    for format, dataset in datasets.items():
        assert dataset.format == format
        assert contents(dataset) == expected(samples)
        assert split_names(dataset) == split_names(datasets["coco"])
        assert [c.name for c in dataset.categories] == [c.name for c in datasets["coco"].categories]
        sizes = {r.path.name: (r.width, r.height) for records in dataset.splits.values() for r in records}
        assert sizes == {sample.name: sample.size for sample in samples}


@every_format
def test_windows_text_and_system_litter_change_nothing(tmp_path, format):
    clean = load_dataset(export(tmp_path, format))
    for file in [*(tmp_path / "labels").iterdir(), *tmp_path.glob("*.txt")]:
        text = (
            file.read_text()
            .replace(" ", "\t")
            .replace("\n", " \r\n\r\n" if file.stem != "classes" else "\r\n")
        )
        write(file, codecs.BOM_UTF8 + text.encode())
        write(file.with_name("._" + file.name), b"\0\5\26\7")
    shutil.copytree(tmp_path / "labels", tmp_path / "__MACOSX/labels")
    shutil.copytree(tmp_path / "labels", tmp_path / "output/run")
    for litter in ("images/.DS_Store", "images/Thumbs.db", "images/._a.png", "output/run/config.yaml"):
        write(tmp_path / litter, b"\0\1")
    write(tmp_path / "output/run/metrics.json", "{}")
    (tmp_path / "images/loop").symlink_to(tmp_path)
    messy = load_dataset(tmp_path)
    assert (contents(messy), messy.notes) == (expected(), clean.notes)


@every_format
def test_finds_an_image_whose_name_macos_or_windows_respelled(tmp_path, format):
    export(tmp_path, format, [Sample("불량 é.jpg", [("pit", 1, 1, 5, 5)])])
    on_disk = unicodedata.normalize("NFD", "불량 é.JPG")
    (tmp_path / "images/불량 é.jpg").rename(tmp_path / "images" / on_disk)
    assert contents(load_dataset(tmp_path)) == {f"images/{on_disk}": [("pit", 1, 1, 5, 5)]}


@every_format
def test_boxes_are_repaired_and_counted(tmp_path, format):
    boxes = [(30, 5, 40.08, 25), (12, 10, 4, 2), (5, 5, 5, 9), (45, 0, 50, 5), (1, 1, 3, 3), (1, 1, 3, 3)]
    samples = [Sample("a.png", [("pit", *box) for box in boxes]), Sample("b.png", [("pit", 2, 2, 2, 2)])]
    dataset = load_dataset(export(tmp_path, format, samples))
    kept = [(30, 5, 40, 20), (4, 2, 12, 10), (1, 1, 3, 3), (1, 1, 3, 3)]
    assert contents(dataset) == {"images/a.png": [("pit", *box) for box in kept]}
    assert ": 1 (images/b.png)" in note(dataset, "left out because all their boxes")
    assert ": 1 (images/a.png)" in note(dataset, "clipped")
    assert ": 3 (images/a.png, images/b.png)" in note(dataset, "boxes dropped")
    assert ": 1 (" in note(dataset, "repeat")


@every_format
def test_one_message_lists_every_bad_image(tmp_path, format):
    names = ["cut.jpg", "cut2.png", "empty.png", "gone.png", "good.png", "large.png", "link.png"]
    samples = [
        Sample(name, [("pit", 1, 1, 5, 5)], (99, 99) if "large" in name else (64, 64)) for name in names
    ]
    images = export(tmp_path, format, samples) / "images"
    for name in names[:2]:
        write(images / name, (images / name).read_bytes()[:-500])
    write(images / "empty.png", b"")
    (images / "gone.png").unlink()
    (images / "link.png").unlink()
    (images / "link.png").symlink_to("nowhere")
    heading, *lines = refusal(tmp_path, max_pixels=5000).splitlines()
    assert heading.startswith("6 files")
    causes = {"cut.": "truncated", "cut2": "truncated", "empty": "not an image", "gone": "missing"}
    for name, cause in (causes | {"large": "DATASETS.MAX_PIXELS", "link": "No such file"}).items():
        assert any(name in line and cause in line for line in lines)


@every_format
@pytest.mark.parametrize("damage", [b"\xff\xd8\xff garbage", b"[" * 200_000, b"<annotation>" * 100_000])
def test_a_damaged_label_never_passes_as_an_image_without_boxes(tmp_path, format, damage):
    label = export(tmp_path, format) / f"labels/a{FORMATS[format]}"
    if format == "coco":
        label = tmp_path / "labels/instances_val.json"
    write(label, damage)
    message = refusal(tmp_path)
    assert f"labels/{label.name}" in message
    assert len(message) < 500


@every_format
def test_an_oversized_label_is_refused_unread(tmp_path, format):
    with (export(tmp_path, format) / f"labels/a{FORMATS[format]}").open("ab") as stream:
        stream.truncate(2**40)
    assert "over the limit of" in refusal(tmp_path)


def test_deep_folders_are_refused(tmp_path):
    (export(tmp_path, "voc") / ("d/" * 40)).mkdir(parents=True)
    assert "nested more than 32" in refusal(tmp_path)


def test_two_formats_are_named_and_the_key_settles_it(tmp_path):
    export(export(tmp_path, "voc"), "yolo", SAMPLES[:1])
    message = refusal(tmp_path)
    assert all(words in message for words in ("voc (labels/a.xml", "yolo (labels/a.txt", "DATASETS.FORMAT"))
    assert contents(load_dataset(tmp_path, format="voc")) == expected()
    assert "is coco, but" in refusal(tmp_path, format="coco")
    assert "one of auto" in refusal(tmp_path, format="csv")


def test_a_folder_without_labels_says_what_it_holds(tmp_path):
    image = write_image(tmp_path / "a.png")
    write(tmp_path / "camera.xml", "<settings><image/></settings>")
    write(tmp_path / "export.json", [{"annotations": [], "image_id": 1}])
    assert "1 .png, 1 .xml, 1 .json" in refusal(tmp_path)
    assert "is a file" in refusal(image)
    assert "does not exist" in refusal(tmp_path / "typo")


def test_unlabelled_images_are_defect_free_but_masks_and_strays_are_not(tmp_path):
    export(tmp_path, "voc")
    kept = ["images/d.png", "good/e.png"]
    for name in [
        *kept,
        "images/a_mask.png",
        "images/b.bmp",
        "masks/a.png",
        "masks/good/e.png",
        "docs/logo.png",
    ]:
        write_image(tmp_path / name)
    dataset = load_dataset(tmp_path)
    assert contents(dataset) == expected() | {name: [] for name in kept}
    assert ": 2 (" in note(dataset, "kept as free of defects")


def test_an_image_resized_after_labelling_is_refused(tmp_path):
    write_image(export(tmp_path, "voc") / "images/a.png", (80, 40))
    assert "images/a.png: is 80 × 40, but labels/a.xml says 40 × 20" in refusal(tmp_path)


def turned_photo(root, orientation):
    """Stored 40 × 20, black but for (24, 0, 40, 8)."""
    pixels = np.zeros((20, 40), np.uint8)
    pixels[:8, 24:] = 255
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(root / "a.jpg", exif=exif, quality=100)


@pytest.mark.parametrize(
    ("orientation", "size", "box", "remark"),
    [
        (6, (20, 40), (12, 24, 20, 40), None),
        (3, (40, 20), (0, 12, 16, 20), "drawn on the turned image"),
        (6, (0, 0), (12, 24, 20, 40), "drawn on the turned image"),
        *[(orientation, (40, 20), (24, 0, 40, 8), "turned too") for orientation in (5, 6, 7, 8)],
    ],
)
def test_boxes_land_on_the_defect_under_exif_orientation(tmp_path, orientation, size, box, remark):
    turned_photo(tmp_path, orientation)
    write(tmp_path / "a.xml", voc(Sample("a.jpg", [("pit", *box)], size)))
    dataset = load_dataset(tmp_path)
    (record,) = dataset.splits["train"]
    rows, columns, _ = np.nonzero(read_image(record.path) > 128)
    assert record.boxes.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    assert [remark in note for note in dataset.notes if "EXIF" in note] == ([True] if remark else [])


def test_a_label_that_fits_neither_orientation_is_refused(tmp_path):
    turned_photo(tmp_path, 6)
    write(tmp_path / "a.xml", voc(Sample("a.jpg", [("pit", 12, 24, 20, 40)], (40, 20))))
    assert "EXIF orientation 6" in refusal(tmp_path)


def test_class_names_that_look_like_typing_slips_are_noted(tmp_path):
    boxes = [(name, 1, 1, 5, 5) for name in ("Oil spot", "oil_spot", "type10", "type2")]
    dataset = load_dataset(export(tmp_path, "voc", [Sample("a.png", boxes)]))
    assert [(c.id, c.name) for c in dataset.categories] == [
        (1, "Oil spot"),
        (2, "oil_spot"),
        (3, "type2"),
        (4, "type10"),
    ]
    assert "Oil spot / oil_spot" in note(dataset, "case or punctuation")


def test_reading_needs_no_torch():
    code = "import sys; from contreg_d2.data.dataset import folder, summary; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_class_names_that_look_the_same_are_one_class(tmp_path):
    spellings = ["rayé fin", "raye\u0301 fin", " rayé\u00a0fin"]
    dataset = load_dataset(
        export(tmp_path, "labelme", [Sample("a.png", [(name, 1, 1, 5, 5) for name in spellings])])
    )
    assert [category.name for category in dataset.categories] == ["rayé fin"]
