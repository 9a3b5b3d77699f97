"""The one shape that every label format is read into."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from contreg_d2.runtime.detections import Category

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """One image and its N checked boxes.

    Attributes:
        id: the user's own id where the format has one; unique within a split.
        path: the image file.
        name: its POSIX path relative to the data set's folder.
        width: in pixels, of the upright array that `read_image` returns. So is `height`.
        boxes: N×4 float64 pixel corners (x0, y0, x1, y1), inside the image and of positive area.
        classes: N int64 indices into `Dataset.categories`.
        crowd: N bools, COCO's `iscrowd`: a region that is neither a target nor a false alarm.
        outlines: None if no box has a polygon or mask. Otherwise a list of polygons for each box, empty
            where the box is all that is known. A polygon is K×2 floats (x, y) in the frame of `boxes`,
            so the top left pixel spans (0, 0) to (1, 1). It may reach past the image's edge.
        certainties: None for real labels. For a teacher's, N values above 0 and up to 1.
        part: a name that all shots of one part share, in whichever split. Empty for a part of its own.
        signature: from `likeness.signature`, or None if the image was not decoded.
    """

    id: int | str
    path: Path
    name: str
    width: int
    height: int
    boxes: np.ndarray
    classes: np.ndarray
    crowd: np.ndarray
    outlines: list[list[np.ndarray]] | None = None
    certainties: np.ndarray | None = None
    part: str = ""
    signature: np.ndarray | None = None


def signatures(records: Iterable[ImageRecord]) -> list[np.ndarray]:
    """Those of the records that were decoded."""
    return [record.signature for record in records if record.signature is not None]


@dataclass(frozen=True)
class Dataset:
    """A checked and split set of labelled images.

    Attributes:
        root: the folder that was read.
        format: the name of its label format.
        categories: the classes, under the user's ids and names.
        splits: the records of each of train, val and test.
        notes: what was repaired, left out or looks wrong, a line for each kind.
        split_origin: how the splits came about, in words.
        good: the defect-free parts of DATASETS.GOOD for each split, or {} without that folder. They are
            not in `splits`. Their names and ids are those of their own folder, and may recur in `splits`.
        defect_free: for each image in `splits` that has no box, by name, the evidence that it is good.
        unlabelled: the images of DATASETS.UNLABELLED. They have no boxes, but may have defects.
        doubted: the images that are in no split, because they may have a defect without a box.
    """

    root: Path
    format: str
    categories: list[Category]
    splits: dict[str, list[ImageRecord]]
    notes: list[str] = field(default_factory=list)
    split_origin: str = ""
    good: dict[str, list[ImageRecord]] = field(default_factory=dict)
    defect_free: dict[str, str] = field(default_factory=dict)
    unlabelled: list[ImageRecord] = field(default_factory=list)
    doubted: list[ImageRecord] = field(default_factory=list)
