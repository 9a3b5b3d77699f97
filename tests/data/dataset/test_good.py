import shutil

import pytest
from PIL import Image

from contreg_d2.config import load_config
from contreg_d2.config.datasets import load_data
from contreg_d2.data.dataset.folder import load_dataset
from tests.data.exports import Sample, contents, export, note, refusal, write, write_image, write_mask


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


def test_only_headers_are_read_and_copies_and_masks_are_left_out(data, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    photo = write_image(tmp_path / "fine/a.jpg", exif=exif)
    write(photo, photo.read_bytes()[:-100])
    write_mask(tmp_path / "fine/a.png")
    shutil.copy(data / "images/p3_a.png", tmp_path / "fine/copy.png")
    dataset = load_dataset(data, good=tmp_path / "fine")
    ((record,),) = filter(None, dataset.good.values())
    assert (record.path, record.width, record.height, record.boxes.shape) == (photo, 20, 40, (0, 4))
    assert "copy.png" in note(dataset, "has them too")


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
