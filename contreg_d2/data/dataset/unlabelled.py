"""DATASETS.UNLABELLED: a folder of images that may hold defects, beside the labelled data."""

from dataclasses import replace
from pathlib import Path

from contreg_d2.data.dataset.bare import copy_test, list_bare_images
from contreg_d2.data.dataset.groups import compile_pattern, group_key
from contreg_d2.data.findings import Findings
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS

_KEY = "DATASETS.UNLABELLED"


def with_unlabelled(
    dataset: Dataset, path: str | Path, group_pattern: str = "", max_pixels: int = DEFAULT_MAX_PIXELS
) -> Dataset:
    """`dataset` with the images below the folder `path` as its `unlabelled`. Only their headers are read.

    A copy of a labelled image or of a good part is left out, and so is a picture of a part in val or test.
    """
    findings, pattern = Findings(), compile_pattern(group_pattern)
    listed = list_bare_images(path, _KEY, max_pixels, findings)
    scored = held_out(dataset)
    is_scored = copy_test(scored)
    is_known = copy_test([*dataset.splits["train"], *dataset.good.get("train", ())])
    scored_parts = {group_key(record.name, pattern) for record in scored} - {None}
    kept = []
    for record in listed:
        if is_scored(record.path):
            findings.note(f"images of {_KEY} left out because val or test has them too", record.name)
        elif group_key(record.name, pattern) in scored_parts:
            findings.note(f"images of {_KEY} left out because val or test shows the same part", record.name)
        elif is_known(record.path):
            findings.note(f"images of {_KEY} left out because they are labelled, or good parts", record.name)
        else:
            kept.append(record)
    if not kept:
        raise UserError(f"{_KEY}: no image of {path} is left to learn from: {'; '.join(findings.notes())}")
    return replace(dataset, unlabelled=kept, notes=dataset.notes + findings.notes())


def held_out(dataset: Dataset) -> list[ImageRecord]:
    """The images that a run is scored on, good parts included."""
    return [
        record
        for split in ("val", "test")
        for record in (*dataset.splits[split], *dataset.good.get(split, ()))
    ]
