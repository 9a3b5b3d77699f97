"""What a reader returns: labels as the files state them, before they are checked against the images."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from contreg_d2.data.findings import Malformed
from contreg_d2.data.formats.names import natural
from contreg_d2.data.records import Category

Corners = tuple[float, float, float, float]


@dataclass(frozen=True)
class Box:
    """One defect, as its label states it.

    Attributes:
        corners: x0, y0, x1, y1 in pixels, or in shares of the image if its entry is `normalised`.
        name: its class.
        crowd: COCO's `iscrowd`, a region that is neither a target nor a false alarm.
        outline: its polygons, if it has any: each K×2 points (x, y), in the units of `corners`.
    """

    corners: Corners
    name: str
    crowd: bool = False
    outline: Sequence[np.ndarray] = field(default=(), compare=False)


@dataclass
class Entry:
    """One image and its boxes. Paths are POSIX and relative to the data set's folder.

    Attributes:
        image: as `Tree.image_for` or `Tree.image_named` gives it.
        source: the label file; empty if the image has none.
        boxes: its defects. With none, the image counts as free of defects.
        stated_size: the width and height that the label states, to be checked against the image.
        normalised: whether coordinates are shares of the width and height.
        id: the user's id for the image.
        split: "train", "val" or "test", if the label says.
        doubt: why having no boxes would not show the image to be good, such as "their task was skipped".
            If it has none, it is left out with this reason.
        incomplete: whether `boxes` lacks a defect, so that `doubt` holds even if there are some.
    """

    image: str
    source: str
    boxes: list[Box] = field(default_factory=list)
    stated_size: tuple[int, int] | None = None
    normalised: bool = False
    id: int | str | None = None
    split: str | None = None
    doubt: str = ""
    incomplete: bool = False

    def covers(self, marks: Iterable[tuple[float, float] | None]) -> bool:
        """Whether each point x, y lies in a box. None, for a shape of a kind that is not read, does not."""
        boxes = np.sort(np.reshape([box.corners for box in self.boxes], (-1, 2, 2)), 1)
        return all(mark and ((boxes[:, 0] <= mark) & (boxes[:, 1] >= mark)).all(1).any() for mark in marks)

    def leave_out_unless_covered(self, marks: Iterable[tuple[float, float] | None]) -> None:
        """For a format that lists every image: never train a mark without a box as good surface."""
        if not self.covers(marks):
            self.doubt = "they have a point outside every box, or a shape of unknown kind"
            self.incomplete = True


@dataclass
class Labels:
    """All that a reader found in a folder.

    Attributes:
        entries: one for each labelled image.
        categories: the classes. `categories_by_name` numbers them for a format that has no ids.
        split_sources: for each split, the folders and list files that hold its images.
        lists_every_image: whether the format names images without boxes too, so that an image which it
            does not name was never looked at.
        other_files: files that were read as labels but are no entry's `source`.
        other_formats: the files of other formats in the folder, by format. `read_labels` fills it in.
    """

    entries: list[Entry]
    categories: list[Category]
    split_sources: dict[str, list[str]] = field(default_factory=dict)
    lists_every_image: bool = False
    other_files: list[str] = field(default_factory=list)
    other_formats: dict[str, list[str]] = field(default_factory=dict)


def categories_by_name(entries: Iterable[Entry]) -> list[Category]:
    """Classes for a format that has only names: in natural order, numbered from 1."""
    names = sorted({box.name for entry in entries for box in entry.boxes}, key=natural)
    return [Category(index, name) for index, name in enumerate(names, 1)]


def extent(coordinates: Sequence[float]) -> Corners:
    """The box around x0, y0, x1, y1, ..."""
    if not coordinates or len(coordinates) % 2:
        raise Malformed(f"an outline needs x, y pairs, but has {len(coordinates)} numbers")
    xs, ys = coordinates[0::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_rotated(corners: Corners, radians: float) -> Corners:
    """The upright box around a box that is turned about its centre."""
    if not radians:
        return corners
    x0, y0, x1, y1 = corners
    cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
    width, height = abs(x1 - x0), abs(y1 - y0)
    return around_centre((x0 + x1) / 2, (y0 + y1) / 2, width * cos + height * sin, width * sin + height * cos)


def around_centre(x: float, y: float, width: float, height: float) -> Corners:
    """The corners of a box with this centre and size."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def look_like_corners(numbers: np.ndarray, telling: np.ndarray) -> bool:
    """Whether N×4 numbers, which should each be a place and a size, are pairs of corners instead.

    Args:
        telling: N bools, true where something speaks for corners, as when the box would leave the image.
    """
    return bool(len(numbers) and (numbers[:, 2:] > numbers[:, :2]).all() and telling.mean() >= 0.2)
