from collections import Counter

import pytest

from contreg_d2.config import load_config
from contreg_d2.config.datasets import load_data
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.splits import Fold
from contreg_d2.errors import UserError
from tests.data.exports import Sample, export, note, refusal, split_names, write, write_image

KINDS = ["pit", "pit", None, "cut", "pit"] * 4
GROUPS = r"^(p\d+)_"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Twenty parts with two pictures each, in splits of the folder's own, and good parts beside it."""
    root = tmp_path_factory.mktemp("folds") / "data"
    samples = [
        Sample(f"p{number}_{side}.png", [(kind, 1, 1, 5, 5)] if kind else [])
        for number, kind in enumerate(KINDS)
        for side in "ab"
    ]
    write(export(root, "voc", samples) / "val.txt", "p0_a\np1_a")
    for number in range(30):
        write_image(root.parent / f"fine/{number}.png")
    return root


def test_each_image_is_tested_once_in_whole_groups(data):
    keys = ["DATASETS.PATH", str(data), "DATASETS.GOOD", str(data.parent / "fine"), "DATASETS.FOLDS", 4]
    keys += ["DATASETS.GROUP_PATTERN", GROUPS]
    turns = [
        load_data(load_config("quick/baseline.yaml", [*keys, "DATASETS.FOLD", n, "SEED", n]), None)
        for n in range(4)
    ]
    for part, total in (("splits", 40), ("good", 30)):
        names = [{split: {r.name for r in own} for split, own in getattr(t, part).items()} for t in turns]
        tested = [name for turn in names for name in turn["test"]]
        assert len(tested) == len(set(tested)) == total
        for turn, following in zip(names, names[1:] + names[:1], strict=True):
            assert turn["val"] == following["test"]
            assert turn["train"] == set(tested) - turn["val"] - turn["test"]
    for turn in turns:
        parts = Counter(int(name[1:].split("_")[0]) for name in split_names(turn)["test"])
        assert set(parts.values()) == {2}
        assert 4 <= len(parts) <= 6
        assert {int(label) for record in turn.splits["train"] for label in record.classes} == {0, 1}
    assert note(turns[0], "ignores the folder's own splits")


def test_a_runs_saved_splits_come_first(data):
    first = load_dataset(data, fold=Fold(0, 4))
    saved = {split: [record.name for record in own] for split, own in first.splits.items()}
    assert split_names(load_dataset(data, fold=Fold(1, 4), saved_splits=saved)) == split_names(first)


def test_more_folds_than_groups(data):
    assert "too many for the data's 20" in refusal(data, group_pattern=GROUPS, fold=Fold(0, 21))
    assert all(load_dataset(data, group_pattern=GROUPS, fold=Fold(n, 20)).splits["test"] for n in (0, 19))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"FOLDS": 2}, "3 or more"),
        ({"FOLDS": 3, "FOLD": 3}, "from 0 to 2"),
        ({"FOLD": 1}, "needs DATASETS.FOLDS"),
        ({"FOLDS": 3, "TRAIN": "('a',)"}, "registered sets"),
    ],
)
def test_keys_that_cannot_work(keys, cause):
    with pytest.raises(UserError, match=cause):
        load_config(
            "quick/baseline.yaml", [x for key, value in keys.items() for x in (f"DATASETS.{key}", value)]
        )
