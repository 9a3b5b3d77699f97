"""DATASETS.GOOD: a folder of defect-free parts, beside the labelled data."""

import hashlib
import posixpath
from dataclasses import replace
from pathlib import Path

from contreg_d2.data.dataset.bare import copy_test, list_bare_images
from contreg_d2.data.dataset.groups import compile_pattern, group_key
from contreg_d2.data.dataset.splits import Fold
from contreg_d2.data.findings import Findings
from contreg_d2.data.records import SPLITS, Dataset, ImageRecord
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS

_KEY = "DATASETS.GOOD"
_FIFTHS = ("train", "train", "train", "val", "test")


def with_good_parts(
    dataset: Dataset,
    path: str | Path,
    group_pattern: str = "",
    max_pixels: int = DEFAULT_MAX_PIXELS,
    fold: Fold | None = None,
) -> Dataset:
    """`dataset` with the images below the folder `path` as its `good`. Only their headers are read.

    A hash of its name, or of its group under `group_pattern`, puts each image in a split, 6:2:2, so new
    files move no old ones. A group that the labelled data has too goes to the same split as there.
    With a `fold`, the hash deals the images to folds instead, which take turns as the labelled ones do.
    """
    findings, pattern = Findings(), compile_pattern(group_pattern)
    listed = list_bare_images(path, _KEY, max_pixels, findings)
    labelled = [(split, record) for split, records in dataset.splits.items() for record in records]
    is_labelled = copy_test(record for _, record in labelled)
    split_of_group = {group_key(record.name, pattern): split for split, record in reversed(labelled)}
    good: dict[str, list[ImageRecord]] = {split: [] for split in SPLITS}
    for record in listed:
        name = record.name
        if is_labelled(record.path):
            findings.note(f"images of {_KEY} left out because the labelled data has them too", name)
            continue
        if (key := group_key(name, pattern)) is None:
            split = _dealt(posixpath.splitext(name)[0], fold)
        else:
            split = split_of_group.get(key) or _dealt(key, fold)
        good[split].append(record)
    for split in SPLITS:
        if not good[split]:
            findings.note(f"splits that get no image from {_KEY}", split)
    return replace(dataset, good=good, notes=dataset.notes + findings.notes())


def _dealt(key: object, fold: Fold | None) -> str:
    number = int.from_bytes(hashlib.sha256(ascii(key).encode()).digest())
    return fold.split_of(number) if fold else _FIFTHS[number % len(_FIFTHS)]
