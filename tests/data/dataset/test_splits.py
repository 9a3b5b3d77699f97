import random
import shutil
from collections import Counter
from dataclasses import replace
from string import ascii_lowercase

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.splits import Fold, deal, fold_splits, train_subset
from contreg_d2.errors import UserError
from tests.data.exports import (
    Sample,
    export,
    note,
    record,
    refusal,
    split_names,
    write,
    write_image,
    write_pixels,
)
from tests.data.shots import shot, texture


def population(counts):
    """`counts[k]` records of class k; the last count is of records without boxes."""
    return [
        record(f"{label}_{index}.png", *([[0, 0, 1, 1], [label]] if label < len(counts) - 1 else []))
        for label, count in enumerate(counts)
        for index in range(count)
    ]


def by_class(records):
    return Counter(int(record.name.split("_")[0]) for record in records)


def samples(count, pattern="{}.png"):
    return [Sample(pattern.format(index, index // 4), [("pit", 1, 1, 5, 5)]) for index in range(count)]


def sizes(dataset):
    return [len(records) for records in dataset.splits.values()]


counts = st.lists(st.integers(1, 40), min_size=1, max_size=6)


def places(splits):
    return {record.name: split for split, records in splits.items() for record in records}


def unnumbered(count, kinds=3):
    """Records whose names hold no serial number. One in `kinds` + 1 is good."""
    names = random.Random(0)
    return [
        record(
            f"{''.join(names.choices(ascii_lowercase, k=9))}.png", *([[0, 0, 1, 1], [n]] if n < kinds else [])
        )
        for n in (number % (kinds + 1) for number in range(count))
    ]


@given(counts)
def test_any_data_gives_a_usable_partition_whatever_the_order(counts):
    records = population(counts)
    splits = deal(records)
    assert sorted(r.name for own in splits.values() for r in own) == sorted(r.name for r in records)
    assert sum(counts) < 3 or sum(counts[:-1]) < len(counts) + 1 or all(splits.values())
    if sum(counts[:-1]) >= len(counts) + 1 > 2:  # a part for each class, and two to spare
        assert set(by_class(splits["train"])) >= set(range(len(counts) - 1))
        assert all(any(len(r.boxes) for r in own) for own in splits.values())
    random.Random(0).shuffle(records)
    assert places(deal(records)) == places(splits)


@pytest.mark.parametrize("count", range(5, 16))
def test_a_handful_of_parts_gives_train_every_class_and_the_others_a_defect(count):
    for start in range(0, 400, count):
        splits = deal(unnumbered(start + count, kinds=2)[start:])
        assert {int(label) for r in splits["train"] for label in r.classes} == {0, 1}
        assert any(len(r.boxes) for r in splits["val"])
        assert any(len(r.boxes) for r in splits["test"]) or count < 6


def test_shares_are_exact_for_serial_numbers_and_near_for_other_names():
    splits = deal(population([50, 20, 100]))
    assert [list(by_class(own).values()) for own in splits.values()] == [
        [30, 12, 60],
        [10, 4, 20],
        [10, 4, 20],
    ]
    assert [len(own) for own in deal(unnumbered(2000)).values()] == pytest.approx([1200, 400, 400], abs=50)
    in_folders = [record(f"{each.name[:-4]}/top.png") for each in unnumbered(2000)]
    assert [len(own) for own in deal(in_folders).values()] == pytest.approx([1200, 400, 400], abs=50)


def test_train_gets_at_least_half_of_the_large_parts():
    for start in range(0, 120, 6):
        parts = unnumbered(start + 6, kinds=1)[start:]
        shots = [replace(each, name=f"{n}{each.name}", part=each.name) for each in parts for n in range(10)]
        assert len(deal(shots)["train"]) >= 30


@pytest.mark.parametrize("split", [deal, lambda records: fold_splits(records, Fold(1, 5))])
def test_new_images_move_no_old_ones(split):
    records = unnumbered(300)
    whole = places(split(records))
    for count in range(50, 300, 7):
        assert places(split(records[:count])).items() <= whole.items()


def write_shots(folder, names, part_of):
    random = np.random.default_rng(0)
    for name in names:
        write_pixels(folder / f"{name}.png", shot(texture(part_of(name)), random))
        write(folder / f"{name}.txt", "0 0.5 0.5 0.2 0.2")


@pytest.mark.parametrize("fold", [None, Fold(0, 5)])
def test_shots_of_a_part_share_a_split_and_later_ones_join_it(tmp_path, fold):
    write_shots(tmp_path, range(30), lambda number: number // 2)
    before = places(load_dataset(tmp_path, fold=fold).splits)
    write_shots(tmp_path, range(100, 120), lambda number: number - 100)
    after = places(load_dataset(tmp_path, fold=fold).splits)
    assert before.items() <= after.items()
    assert all(
        after[f"{2 * n}.png"] == after[f"{2 * n + 1}.png"] == after[f"{100 + n}.png"] for n in range(15)
    )


def test_a_crowd_of_one_product_is_parted_by_its_labels(tmp_path):
    write_shots(tmp_path, range(48), lambda number: "product")
    for number in range(48):
        write(tmp_path / f"{number}.txt", f"0 {0.1 + number // 2 % 6 / 7} {0.1 + number // 12 / 5} 0.01 0.01")
    dataset = load_dataset(tmp_path)
    parts = {r.name: r.part for records in dataset.splits.values() for r in records}
    assert parts == {f"{number}.png": f"{number // 2 * 2}.png" for number in range(48)}
    assert "GROUP_PATTERN" in note(dataset, "too alike")


@given(counts, st.integers(0, 9))
def test_subsets_are_nested_and_stratified(counts, seed):
    records = population(counts)
    smaller = []
    for fraction in (0.001, 0.1, 0.25, 0.5, 1):
        subset = train_subset(records, fraction, seed)
        assert len(subset) == max(1, round(fraction * len(records)))
        assert set(smaller) <= set(subset)
        assert len(by_class(subset)) == min(len(subset), len(counts))
        if fraction * min(counts) >= 1:
            assert all(abs(by_class(subset)[k] - fraction * count) <= 2 for k, count in enumerate(counts))
        smaller = subset
    assert smaller == records


def test_subsets_follow_the_seed_and_refuse_impossible_fractions():
    records = population([30, 30])
    assert train_subset(records, 0.2, 0) == train_subset(records[::-1], 0.2, 0)[::-1]
    assert train_subset(records, 0.2, 0) != train_subset(records, 0.2, 1)
    with pytest.raises(UserError, match="TRAIN_FRACTION"):
        train_subset(records, 0, 0)


@pytest.mark.parametrize(
    ("folders", "result"),
    [
        (["."], [12, 4, 4]),
        (["train"], [12, 4, 4]),
        (["salt_spray_test", "rig"], [24, 8, 8]),
        (["train", "valid"], [20, 20, 0]),
        (["pcb_train", "pcb_test"], [15, 5, 20]),
        (["all", "Validation"], [20, 20, 0]),
        (["train2017", "val2017", "extra"], [20, 20, 0]),
    ],
)
def test_missing_splits_are_completed(tmp_path, folders, result):
    for folder in folders:
        export(tmp_path / folder, "voc", samples(20))
    dataset = load_dataset(tmp_path)
    assert sizes(dataset) == result
    assert ("the test split is empty" in dataset.notes) == (result[2] == 0)
    assert any("none of the folder's splits: 20" in note for note in dataset.notes) == ("extra" in folders)


def test_a_list_that_names_a_missing_image_is_refused_with_its_line(tmp_path):
    write(export(tmp_path, "voc", samples(3)) / "splits/train.txt", "0\n\nimages/1.png\nlost\n")
    assert "splits/train.txt:4: the image lost is missing" in refusal(tmp_path)


def test_identical_images_share_a_split_even_in_another_file_format(tmp_path):
    images = export(tmp_path, "voc", samples(20)) / "images"
    for index in range(20):
        Image.open(images / f"{index}.png").save(images / f"copy{index}.bmp")
        write(tmp_path / f"labels/copy{index}.xml", (tmp_path / f"labels/{index}.xml").read_text())
    for names in split_names(load_dataset(tmp_path)).values():
        assert names
        assert {f"copy{name[:-4]}.bmp" for name in names if "png" in name} == {n for n in names if "bmp" in n}


@pytest.mark.parametrize(
    ("name", "pattern"), [("{0}_pos{1}.png", r"_(pos\d+)"), ("pos{1}_png.rf.{0:032x}.png", "")]
)
def test_groups_share_a_split(tmp_path, name, pattern):
    dataset = load_dataset(export(tmp_path, "voc", samples(40, name)), group_pattern=pattern)
    assert sizes(dataset) == [24, 8, 8]
    positions = [{name.partition("pos")[2][0] for name in names} for names in split_names(dataset).values()]
    assert [len(each) for each in positions] == [6, 2, 2]


def test_leaks_across_the_users_own_splits_are_reported_not_changed(tmp_path):
    for split in ("train", "val"):
        export(tmp_path / split, "voc", samples(2, split + "_{}.png"))
    shutil.copy(tmp_path / "train/images/train_0.png", tmp_path / "val/images/val_1.png")
    dataset = load_dataset(tmp_path, group_pattern=r"\d")
    assert sizes(dataset) == [2, 2, 0]
    assert "train_0.png in train = val/images/val_0.png in val" in note(dataset, "more than one split")
    assert len({record.part for records in dataset.splits.values() for record in records}) == 1


def test_a_useless_group_pattern_is_refused(tmp_path):
    export(tmp_path, "voc")
    assert "not a regular expression" in refusal(tmp_path, group_pattern="*.png")
    assert "matches no file name" in refusal(tmp_path, group_pattern="part")


def test_saved_splits_outlast_new_images_but_not_lost_ones(tmp_path):
    export(tmp_path, "voc", samples(3))
    saved = {"train": ["images/2.png"], "val": ["images/0.png"], "test": ["images/1.png"]}
    write_image(tmp_path / "images/new.png")
    dataset = load_dataset(tmp_path, saved_splits=saved)
    assert split_names(dataset) == {"train": ["2.png"], "val": ["0.png"], "test": ["1.png"]}
    assert "images/new.png" in note(dataset, "saved splits")
    (tmp_path / "images/1.png").unlink()
    (tmp_path / "labels/1.xml").unlink()
    assert "images/1.png: is in the run's saved test split" in refusal(tmp_path, saved_splits=saved)


@pytest.mark.parametrize(
    ("step", "period", "together"), [(20, 1000, True), (20, 100, False), (1, 1000, False)]
)
def test_sides_that_a_clock_shows_to_be_shot_in_one_moment_share_a_split(step, period, together):
    records = [
        replace(record(f"at{period * part + step * (2 * shot + side)}.png"), part=f"{part}{'ab'[side]}")
        for part in range(40)
        for side in range(2)
        for shot in range(3)
    ]
    splits = {each.part: split for split, own in deal(records).items() for each in own}
    assert all(splits[f"{part}a"] == splits[f"{part}b"] for part in range(40)) == together
    assert min(Counter(splits.values()).values()) >= 8
