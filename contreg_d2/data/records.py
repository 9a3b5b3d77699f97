"""The one shape that every label format is read into, and the same as COCO ground truth."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from contreg_d2.runtime.detections import Category

SPLITS = ("train", "val", "test")


def role_of(split: str) -> str:
    """Which of SPLITS a split is. Registered data may have further test sets, named `test_<set>`."""
    return split.partition("_")[0]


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
            so the top left pixel spans (0, 0) to (1, 1). It may reach past the image's edge. The defect is
            the union of its polygons, so one with holes comes in strips.
        certainties: None for real labels. For a teacher's, N values above 0 and up to 1.
        part: a name that all shots of one part share, in whichever split. Empty for a part of its own.
        signature: from `likeness.signature`, or None if the image was not decoded.
        stated_areas: N values of COCO's `area`, with 0 where a label states none. None if no label can.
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
    stated_areas: np.ndarray | None = None

    @property
    def areas(self) -> np.ndarray:
        """The N areas that make a defect small, medium or large: those stated, or else the boxes'."""
        of_boxes = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(1)
        return (
            of_boxes
            if self.stated_areas is None
            else np.where(self.stated_areas, self.stated_areas, of_boxes)
        )


def clip_polygon(points: np.ndarray, width: int, height: int) -> np.ndarray:
    """The part of a K×2 polygon that lies in a picture. What was outside runs along the picture's edge."""
    if (points >= 0).all() and (points <= [width, height]).all():
        return points
    # A vertex where a side crosses an edge keeps the side's slant when the rest is pushed in.
    for axis, edge in ((0, 0), (0, width), (1, 0), (1, height)):
        following = np.roll(points, -1, 0)
        start, end = points[:, axis] - edge, following[:, axis] - edge
        sides = np.flatnonzero(start * end < 0)
        shares = start[sides] / (start - end)[sides]
        points = np.insert(
            points, sides + 1, (points[sides] + shares[:, None] * (following - points)[sides]), 0
        )
    return points.clip(0, [width, height])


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


def to_coco(records: list[ImageRecord], categories: list[Category], polygons: bool = False) -> dict[str, Any]:
    """Ground truth that plain pycocotools scores properly, under the user's ids and names.

    With `polygons`, outlines are written too.
    """
    images = []
    annotations: list[dict[str, Any]] = []
    for record in with_unique_ids(records):
        images.append(
            {"id": record.id, "file_name": record.name, "width": record.width, "height": record.height}
        )
        outlines = record.outlines or [[]] * len(record.boxes)
        for (x0, y0, x1, y1), label, crowd, area, outline in zip(
            record.boxes.tolist(), record.classes, record.crowd, record.areas.tolist(), outlines, strict=True
        ):
            annotations.append(
                {
                    "id": len(annotations) + 1,  # pycocotools takes a match with id 0 for no match
                    "image_id": record.id,
                    "category_id": categories[label].id,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": area,
                    "iscrowd": int(crowd),
                }
            )
            if polygons and outline:
                inside = (clip_polygon(points, record.width, record.height) for points in outline)
                annotations[-1]["segmentation"] = [points.ravel().tolist() for points in inside]
    return {
        "info": {"description": "Written by contreg_d2", "version": "1"},
        "licenses": [],
        "images": images,
        "annotations": annotations,
        "categories": [{"id": category.id, "name": category.name} for category in categories],
    }


def with_unique_ids(records: list[ImageRecord]) -> list[ImageRecord]:
    """Make the ids distinct and, since pycocotools sorts them, of one type. The first holder keeps an id."""
    as_type = str if any(isinstance(record.id, str) for record in records) else int
    reserved = {as_type(record.id) for record in records}
    spare = max((record.id for record in records if isinstance(record.id, int)), default=0)
    seen = set()
    result = []
    for record in records:
        id = as_type(record.id)
        if id in seen:
            while (id := as_type(spare)) in reserved:
                spare += 1
            reserved.add(id)
        seen.add(id)
        result.append(record if id == record.id else replace(record, id=id))
    return result
