"""The one shape that every label format is read into."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from contreg_d2.runtime.detections import Category

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class ImageRecord:
    id: int | str  # the user's own id where the format has one; unique within a split
    path: Path
    name: str  # POSIX path relative to the data set's folder
    width: int  # of the array that `read_image` returns
    height: int
    boxes: np.ndarray  # N×4 float64 pixel corners (x0, y0, x1, y1), inside the image, of positive area
    classes: np.ndarray  # N int64 indices into `Dataset.categories`
    crowd: np.ndarray  # N bool: COCO's `iscrowd`, a region that is neither a target nor a false alarm


@dataclass(frozen=True)
class Dataset:
    root: Path
    format: str
    categories: list[Category]
    splits: dict[str, list[ImageRecord]]  # a key for each of SPLITS
    notes: list[str] = field(default_factory=list)  # what was repaired, dropped or looks wrong
    split_origin: str = ""  # how the splits came about, in words
