import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from contreg_d2.data.dataset import sorting
from contreg_d2.data.dataset.fingerprint import fingerprint
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.splits import Fold
from tests.data.exports import note, records, refusal, shot, write, write_image, write_mask, write_pixels


def folder(root, counts):
    for place, count in counts.items():
        for number in range(count):
            write_image(root / place / f"{number:03}.png")
    return root


def load(root, **options):
    return load_dataset(root, needs_boxes=False, **options)


def kind(dataset, record):
    return dataset.categories[record.classes[0]].name if len(record.boxes) else "good"


def tally(dataset):
    return {split: Counter(kind(dataset, each) for each in own) for split, own in dataset.splits.items()}


def names(dataset):
    return {split: [record.name for record in own] for split, own in dataset.splits.items()}


@pytest.mark.parametrize(
    "kinds",
    [
        {"OK": "good", "NG": "defective"},
        {"pass": "good", "fail": "defective"},
        {"ok": "good", "not_ok": "defective"},
        {"no_defect": "good", "defect": "defective"},
        {"良品": "good", "不良品": "defective"},
        {"good_line3": "good", "bad_line3": "defective"},
        {"defect_data/good/day1": "good", "defect_data/bad/day2": "defective"},
        {"OK": "good", "NG/scratch": "scratch", "NG/fine/deep": "fine", "NG/2027-01-02": "defective"},
        {"good": "good", "broken": "broken", "scrap": "scrap"},
        {"day1/OK": "good", "day1/NG": "defective", "day2/OK": "good"},
        {"train/good": "good", "test/good": "good", "test/cut": "cut", "test/broken": "broken"},
        {"good": "good"},
        {"OK/day1": "good", "OK/day2": "good"},
        {"images": "good"},
    ],
    ids=lambda kinds: "+".join(kinds),
)
def test_folders_give_the_verdict_and_the_kind(tmp_path, kinds):
    dataset = load(folder(tmp_path / "data", dict.fromkeys(kinds, 2)))
    found = records(dataset)
    assert {name: kind(dataset, record) for name, record in found.items()} == {
        f"{place}/00{number}.png": own for place, own in kinds.items() for number in range(2)
    }
    for record in (record for record in found.values() if len(record.boxes)):
        assert (record.boxes.tolist(), record.crowd.tolist()) == ([[0, 0, 40, 20]], [True])


@pytest.mark.parametrize(
    ("places", "refused"),
    [
        ("OK NG misc", "misc"),
        ("OK NG .", ""),
        ("OK scratch", "scratch"),
        ("0 1", "0"),
        ("pass other", "pass"),
        ("non_conforming NG", "non_conforming"),
        ("OK NG/normal", "NG/normal"),
        ("OK OK/rejects NG", "OK/rejects"),
        ("OK/day1 OK/unsorted", "OK/unsorted"),
        ("OK OK_and_NG", "OK_and_NG"),
        ("train/good test/good test/unsorted", "test/unsorted"),
        ("train/good test", "test"),
        ("train test", "test"),
        ("unsorted", "unsorted"),
    ],
)
def test_an_image_that_is_not_sorted_is_refused(tmp_path, places, refused):
    message = refusal(folder(tmp_path / "data", dict.fromkeys(places.split(), 1)), needs_boxes=False)
    assert f"\n  {refused}/000.png: not sorted".replace(" /", " ") in message


@pytest.mark.parametrize(
    ("place", "given"), [("NG", "."), ("NG", "NG"), ("NG/scratch", "NG/scratch"), ("bad_parts", "bad_parts")]
)
def test_defective_images_alone_need_a_folder_of_good_parts(tmp_path, place, given):
    root = folder(tmp_path / "data", {place: 3}) / given
    assert "holds no good images" in refusal(root, needs_boxes=False)
    dataset = load(root, good=folder(tmp_path / "other", {".": 3}))
    assert [len(record.boxes) for record in records(dataset).values()] == [1] * 3


@pytest.mark.parametrize("file", ["labels.csv", "verdicts.xlsx", "7_NG.png", "defect_1.png", "ok_1.png"])
def test_a_flat_folder_with_a_sign_of_verdicts_is_refused(tmp_path, file):
    root = folder(tmp_path / "data", {".": 3})
    write_image(root / file) if file.endswith(".png") else write(root / file, "000.png,1\n001.png,0\n")
    assert f"{file} suggests that not all" in refusal(root, needs_boxes=False)


def test_sixteen_good_images_give_val_a_quarter_and_test_none(tmp_path):
    for name in "abcdefghijklmnop":
        write_image(tmp_path / f"data/{name}.png")
    dataset = load(tmp_path / "data")
    assert not dataset.categories
    assert "ALL 16" in note(dataset, "COUNT AS GOOD")
    assert len(dataset.splits["val"]) in (4, 5, 6)
    assert len(dataset.splits["train"]) + len(dataset.splits["val"]) == 16


def test_a_detector_is_pointed_to_the_surface_model(tmp_path):
    assert "surface/baseline.yaml" in refusal(folder(tmp_path, {"OK": 2, "NG": 2}))


@pytest.mark.parametrize("masks", [False, True])
def test_the_test_split_of_mvtec_stays_whole(tmp_path, masks):
    root = folder(tmp_path / "data", {"train/good": 16, "test/good": 3, "test/cut": 4, "test/hole": 2})
    for image in [*root.glob("test/cut/*"), *root.glob("test/hole/*")] if masks else ():
        write_mask(root / "ground_truth" / image.parent.name / f"{image.stem}_mask.png", (255, 2, 2, 9, 9))
    dataset = load(root)
    assert tally(dataset) == {
        "train": {"good": 12},
        "val": {"good": 4},
        "test": {"good": 3, "cut": 4, "hole": 2},
    }
    assert records(dataset)["test/cut/000.png"].crowd.tolist() == [not masks]


def test_every_split_and_fold_gets_both_verdicts_and_whole_parts(tmp_path):
    for part in range(15):
        for number in range(2):
            place = "NG" if part < 5 else "OK"
            write_pixels(tmp_path / f"data/{place}/{chr(97 + part)}{number}.png", shot(part, number))
    for fold in (None, Fold(1, 3)):
        dataset = load(tmp_path / "data", fold=fold)
        assert [set(counts) for counts in tally(dataset).values()] == [{"good", "defective"}] * 3
        assert len({(name[:4], split) for split, own in names(dataset).items() for name in own}) == 15


def test_lists_state_the_splits_and_val_gets_good_parts(tmp_path):
    root = folder(tmp_path / "data", {"OK": 9, "NG": 3})
    write(root / "splits/train.txt", "\n".join([*(f"OK/00{n}" for n in range(8)), "NG/000"]))
    write(root / "splits/val.txt", "NG/001")
    write(root / "splits/test.txt", "NG/002.png\nOK/008.png")
    assert tally(load(root)) == {
        "train": {"good": 6, "defective": 1},
        "val": {"good": 2, "defective": 1},
        "test": {"good": 1, "defective": 1},
    }


def test_shots_of_one_good_part_still_give_a_val(tmp_path):
    for number in range(4):
        write_pixels(tmp_path / f"good/{number}.png", shot(1, number))
    dataset = load(tmp_path)
    assert [len(own) for own in dataset.splits.values()] == [3, 1, 0]
    assert note(dataset, "look like one part")


def test_a_copy_of_a_defective_image_is_not_good_but_its_flawless_twin_is(tmp_path):
    root = folder(tmp_path / "data", {"OK": 4})
    flawless = np.array(Image.fromarray(shot(1)).resize((384, 288), Image.BICUBIC))
    flawed = flawless.copy()
    flawed[100:104, 100:104] -= 40
    shutil.copy(write_pixels(root / "NG/a.png", flawed), root / "OK/copy.png")
    write_pixels(root / "OK/saved_again.jpg", flawed, quality=80)
    write_pixels(root / "OK/twin.png", flawless)
    write_image(root / "OK/9_NG.png")
    dataset = load(root)
    assert {record.name for record in dataset.doubted} == {"OK/copy.png", "OK/saved_again.jpg", "OK/9_NG.png"}
    assert "OK/twin.png" in dataset.defect_free
    assert "OK/copy.png = NG/a.png" in note(dataset, "copies of defective")


def test_good_images_past_the_limit_are_not_read_and_a_run_keeps_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "MOST_GOOD", 10)
    root = folder(tmp_path / "data", {"OK": 20, "NG": 12})
    first = load(root)
    assert sum(tally(first).values(), Counter()) == {"good": 10, "defective": 12}
    assert note(first, "are enough")
    folder(root, {"OK/new": 20})
    assert fingerprint(load(root, saved_splits=names(first))) == fingerprint(first)
    assert fingerprint(load(root)) != fingerprint(first)
