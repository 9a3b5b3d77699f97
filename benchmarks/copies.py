"""Copies of a data set, for experiments that change it."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from contreg_d2.data.records import Dataset, ImageRecord, to_coco
from contreg_d2.files import write_json


def write_copy(dataset: Dataset, folder: Path) -> None:
    """A new folder for each split, with its images and a COCO file."""
    for split, records in dataset.splits.items():
        copy_images(records, folder / split)
        flat = [replace(record, name=record.path.name) for record in records]
        write_json(folder / split / "_annotations.coco.json", to_coco(flat, dataset.categories))


def copy_images(records: Sequence[ImageRecord], folder: Path) -> None:
    """Copy the files side by side into a new folder. Two of one name are an error."""
    folder.mkdir(parents=True)
    for record in records:
        if (target := folder / record.path.name).exists():
            raise SystemExit(f"{record.path}: another image has this file name")
        shutil.copyfile(record.path, target)
