"""What a reader returns: labels as the files state them, before they are checked against the images."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from contreg_d2.data.findings import Malformed
from contreg_d2.data.records import Category

Corners = tuple[float, float, float, float]


@dataclass(frozen=True)
class Box:
    corners: Corners
    name: str
    crowd: bool = False


@dataclass
class Entry:
    """One image and its boxes. Paths are POSIX and relative to the data set's folder."""

    image: str
    source: str  # the label file; empty if the image has none
    boxes: list[Box] = field(default_factory=list)
    stated_size: tuple[int, int] | None = None  # width, height
    normalised: bool = False  # corners are shares of the width and height
    id: int | str | None = None
    split: str | None = None


@dataclass
class Labels:
    entries: list[Entry]
    categories: list[Category]
    split_sources: dict[str, list[str]] = field(default_factory=dict)  # split -> folders and list files


def categories_by_name(entries: Iterable[Entry]) -> list[Category]:
    """Classes for a format that has only names: in natural order, numbered from 1."""

    def natural(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name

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
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
