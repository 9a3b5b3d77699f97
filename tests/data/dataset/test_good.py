import shutil
from itertools import chain, product

import numpy as np
import pytest
from PIL import Image

from contreg_d2.config import load_config
from contreg_d2.config.datasets import load_data
from contreg_d2.data.dataset.folder import load_dataset
from tests.data.exports import (
    FORMATS,
    SHOT_SIZE,
    Sample,
    contents,
    export,
    note,
    refusal,
    shot,
    write,
    write_image,
    write_mask,
    write_pixels,
)


@pytest.fixture
def data(tmp_path):
    return export(tmp_path / "data", "voc", [Sample(f"p{n}_a.png", [("pit", 1, 1, 5, 5)]) for n in range(10)])


def places(splits):
    return {record.name: split for split, records in splits.items() for record in records}


def test_good_parts_are_dealt_apart_from_the_splits_and_stay_put(data, tmp_path):
    for number in range(100):
        write_image(tmp_path / f"fine/{number}.bmp")
    keys = ["DATASETS.PATH", str(data), "DATASETS.GOOD", str(tmp_path / "fine")]
    dataset = load_data(load_config("quick/baseline.yaml", keys), None)
    assert places(dataset.splits) == places(load_dataset(data).splits)
    assert [len(records) for records in dataset.good.values()] == pytest.approx([60, 20, 20], abs=10)
    write_image(tmp_path / "fine/0/new.png")
    moved = (tmp_path / "fine").rename(tmp_path / "moved")
    assert places(load_dataset(data, good=moved).good).items() > places(dataset.good).items()


def test_a_group_shares_a_split_with_itself_and_with_the_labelled_data(data, tmp_path):
    for name in (f"p{number}_{side}.png" for number in range(20) for side in "xy"):
        write_image(tmp_path / "fine" / name)
    dataset = load_dataset(data, group_pattern=r"^(p\d+)_", good=tmp_path / "fine")
    both = places(dataset.splits) | places(dataset.good)
    assert len({(name.split("/")[-1].split("_")[0], split) for name, split in both.items()}) == 20


def test_damaged_files_copies_and_masks_are_left_out(data, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    photo = write_image(tmp_path / "fine/a.jpg", exif=exif)
    write(tmp_path / "fine/cut.jpg", photo.read_bytes()[:-100])
    write_mask(tmp_path / "fine/a.png")
    shutil.copy(data / "images/p3_a.png", tmp_path / "fine/copy.png")
    dataset = load_dataset(data, good=tmp_path / "fine")
    ((record,),) = filter(None, dataset.good.values())
    assert (record.path, record.width, record.height, record.boxes.shape) == (photo, 20, 40, (0, 4))
    assert "copy.png = images/p3_a.png" in note(dataset, "has them too")
    assert "cut.jpg" in note(dataset, "damaged")


@pytest.mark.parametrize(
    "name",
    ["NG/b.png", "day1/rejects/b.png", "day1/pits/b.png", "OK/b_NG.png", "Ausschuss/b.png", "unsorted/b.png"],
)
def test_a_name_speaks_against_a_good_part(data, tmp_path, name):
    for each in ("OK/a.png", name):
        write_image(tmp_path / "fine" / each)
    dataset = load_dataset(data, good=tmp_path / "fine")
    assert list(places(dataset.good)) == ["OK/a.png"]
    assert name in note(dataset, "left out")


@pytest.mark.parametrize("format", FORMATS)
def test_a_label_speaks_against_a_good_part(data, tmp_path, format):
    dataset = load_dataset(data, good=export(tmp_path / "fine", format))
    assert list(places(dataset.good)) == ["images/c.png"]
    assert "images/a.png, images/b.png" in note(dataset, "their labels")


@pytest.fixture
def photographed(tmp_path):
    """Parts 0 to 19, of which the even ones are defective."""
    samples = [Sample(f"{n}.png", [("pit", 1, 1, 5, 5)] * (1 - n % 2), SHOT_SIZE) for n in range(20)]
    for number in range(20):
        write_pixels(
            export(tmp_path / "data", "voc", samples[number:][:1]) / f"images/{number}.png", shot(number)
        )
    return tmp_path / "data"


def test_copies_and_other_shots_of_defective_parts_are_not_good(photographed, tmp_path):
    write_pixels(tmp_path / "fine/a.jpg", shot(0), quality=85)
    write_pixels(tmp_path / "fine/b.bmp", shot(1))
    write_pixels(tmp_path / "fine/c.png", shot(2, 1)[:, ::-1])
    write_pixels(tmp_path / "fine/d.png", shot(4, 2))
    for frame in range(12):
        write_pixels(tmp_path / f"fine/film{frame}.png", shot(6, 1 + frame % 3) + frame)
    write_pixels(tmp_path / "fine/new.png", shot(50))
    dataset = load_dataset(photographed, good=tmp_path / "fine")
    assert list(places(dataset.good)) == ["new.png"]
    assert "a.jpg = images/0.png, b.bmp = images/1.png" in note(dataset, "has them too")


def test_parts_of_one_design_are_no_copies_of_each_other(tmp_path):
    random = np.random.default_rng(0)
    design = random.integers(60, 200, (12, 16)).repeat(16, 0).repeat(16, 1)
    boxes = [[("pit", 4 * n, 3 * n, 4 * n + 6, 3 * n + 6)] * bool(n % 3) for n in range(48)]
    data = export(
        tmp_path / "data", "voc", [Sample(f"{n}.png", own, (256, 192)) for n, own in enumerate(boxes)]
    )
    for number, own in enumerate(boxes):
        labelled, good = (design + random.normal(0, 2, (2, *design.shape))).astype(np.uint8)
        for _, x0, y0, x1, y1 in own:
            labelled[y0:y1, x0:x1] -= 40
        write_pixels(data / f"images/{number}.png", labelled)
        write_pixels(tmp_path / f"fine/{number}.png", good)
    Image.open(data / "images/5.png").save(tmp_path / "fine/copy.jpg")
    dataset = load_dataset(data, good=tmp_path / "fine")
    assert len(dataset.defect_free) == 16
    assert set(places(dataset.good)) == {f"{number}.png" for number in range(48)}
    assert all(dataset.good.values())


def test_shots_of_one_part_share_a_split_with_each_other_and_with_the_labelled_data(photographed, tmp_path):
    def add(parts, numbers):
        for part, number in product(parts, numbers):
            write_pixels(tmp_path / f"fine/{number}_{part}.png", shot(part, number))
        return load_dataset(photographed, good=tmp_path / "fine")

    dataset = add([*range(1, 20, 2), *range(20, 40)], (1, 2))
    labelled, good = places(dataset.splits), places(dataset.good)
    assert [good[f"2_{part}.png"] for part in range(20, 40)] == [
        good[f"1_{part}.png"] for part in range(20, 40)
    ]
    assert all(good[f"2_{part}.png"] == labelled[f"images/{part}.png"] for part in range(1, 20, 2))
    parts = {record.name: record.part for record in chain(*dataset.good.values())}
    assert parts["2_1.png"] == "images/1.png" and parts["1_20.png"] == parts["2_20.png"] != parts["1_21.png"]
    assert places(add(range(20, 60), [3]).good).items() > good.items()


def test_a_folder_inside_the_data_is_used_once(data):
    write(data / "train.txt", "\n".join(f"p{number}_a" for number in range(10)))
    write_image(data / "good/x.png")
    dataset = load_dataset(data, good=data / "good")
    assert (list(places(dataset.good)), len(contents(dataset))) == (["x.png"], 10)
    assert not [line for line in dataset.notes if "x.png" in line]


def test_refusals(data, tmp_path):
    assert "DATASETS.GOOD" in refusal(data, good=tmp_path / "typo")
    write(tmp_path / "fine/notes.txt", "")
    assert "holds no images" in refusal(data, good=tmp_path / "fine")
    write(tmp_path / "fine/a.png", "")
    assert "a.png: not an image" in refusal(data, good=tmp_path / "fine")
