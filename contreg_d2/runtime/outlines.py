"""The pixels of one defect, and their other forms: polygons, arrays and COCO's run lengths."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

_COLUMN = 1 << 32  # pixel (x, y) has the number x × _COLUMN + y
_FINE = 5  # COCO puts a polygon on a grid so many times as fine as the pixels
_STRIP = 1 << 20  # logits are resized so many pixels at a time


@dataclass(frozen=True, eq=False)
class Mask:
    """A set of pixels, held as runs down the columns, so that its memory does not depend on the image's size.

    `a & b` are the pixels of both, and `a - b` those of `a` alone. An empty mask is false.

    Attributes:
        runs: N×2 rising pixel numbers: the first of each run, and the one after its last.
    """

    runs: np.ndarray

    @classmethod
    def of_pixels(cls, pixels: np.ndarray, left: int = 0, top: int = 0) -> "Mask":
        """The true pixels of an H×W array whose corner lies at `left`, `top`."""
        columns = np.zeros((pixels.shape[1], pixels.shape[0] + 2), bool)
        columns[:, 1:-1] = pixels.T
        x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), pixels.shape[0] + 1)
        return cls(((x + left) * _COLUMN + y + top).reshape(-1, 2))

    @classmethod
    def of_outline(cls, polygons: Iterable[np.ndarray], height: int, width: int) -> "Mask":
        """The pixels of an image whose centres lie in any of the K×2 `polygons`, exactly as in pycocotools.

        The top left pixel spans (0, 0) to (1, 1). What a polygon goes round twice is a hole.
        """
        return cls.union(cls(_crossings(polygon, height, width).reshape(-1, 2)) for polygon in polygons)

    @classmethod
    def of_box(cls, box: Sequence[float] | np.ndarray) -> "Mask":
        """The pixels whose centres lie within the corners (x0, y0, x1, y1)."""
        x0, y0, x1, y1 = pixel_box(box)
        return cls(np.arange(x0, x1 if y0 < y1 else x0)[:, None] * _COLUMN + [y0, y1])

    @classmethod
    def union(cls, masks: Iterable["Mask"]) -> "Mask":
        """The pixels of any of them."""
        return cls._covered([mask.runs for mask in masks], 1)

    def __and__(self, other: "Mask") -> "Mask":
        return self._covered([self.runs, other.runs], 2)

    def __sub__(self, other: "Mask") -> "Mask":
        return self._covered([self.runs, other.runs[:, ::-1]], 1)

    @classmethod
    def _covered(cls, runs: list[np.ndarray], least: int) -> "Mask":
        """The pixels that so many runs cover. A run that goes backwards counts against them."""
        ends = np.concatenate([np.empty((0, 2), np.int64), *runs]).ravel()
        places, index = np.unique(ends, return_inverse=True)
        inside = np.bincount(index, np.tile([1, -1], len(ends) // 2)).cumsum() >= least
        return cls(places[np.diff(inside, prepend=False)].reshape(-1, 2))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and np.array_equal(self.runs, other.runs)

    def __hash__(self) -> int:
        return hash(self.runs.tobytes())

    def __bool__(self) -> bool:
        return len(self.runs) > 0

    @property
    def area(self) -> int:
        """The number of pixels."""
        return int((self.runs[:, 1] - self.runs[:, 0]).sum())

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The corners around the pixels, or zeros if there are none."""
        x, y = np.divmod(self.runs, _COLUMN)
        return (int(x[0, 0]), int(y.min()), int(x[-1, 0]) + 1, int(y.max())) if self else (0, 0, 0, 0)

    def within(self, box: Sequence[float] | np.ndarray) -> "Mask":
        """The pixels whose centres lie within the corners (x0, y0, x1, y1)."""
        x0, y0, x1, y1 = pixel_box(box)
        first, last = self.runs[:, 0].searchsorted((x0 * _COLUMN, x1 * _COLUMN))
        runs = self.runs[first:last]
        y = runs % _COLUMN
        runs = runs - y + np.minimum(np.maximum(y, y0), y1)
        return Mask(runs[runs[:, 0] < runs[:, 1]])

    def moved(self, right: int, down: int) -> "Mask":
        """The same shape elsewhere. Pixels that leave the image are then only fit for `&` and `union`."""
        return Mask(self.runs + (int(right) * _COLUMN + int(down)))

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Whether each of N×2 points (x, y) lies on one of the pixels."""
        numbers = np.floor(points).astype(np.int64) @ [_COLUMN, 1]
        return self.runs.ravel().searchsorted(numbers, "right") % 2 == 1

    def pixels(self, height: int, width: int, left: int = 0, top: int = 0) -> np.ndarray:
        """H×W bools for the part of the image whose corner lies at `left`, `top`."""
        part = self.within((left, top, left + width, top + height)).moved(-left, -top)
        lengths = part._lengths(height, width)
        return np.ascontiguousarray(
            (np.arange(len(lengths)) % 2 == 1).repeat(lengths).reshape(width, height).T
        )

    def polygons(self) -> list[np.ndarray]:
        """K×2 points (x, y) along the pixels' edges: a ring for each piece, and one for each hole.

        Pixels that meet at a corner are one piece. Holes go round the other way: see `signed_area`.
        """
        # Each run's top edge leads to the right, and its bottom edge to the left.
        tails = (self.runs + np.array([0, _COLUMN])).ravel()
        heads = (self.runs + np.array([_COLUMN, 0])).ravel()
        # On each line between two columns, upright edges join the ends of these in pairs.
        is_top = np.arange(len(tails)) % 2 == 0
        pairs = np.lexsort((np.tile(~is_top, 2), np.concatenate([heads, tails]))).reshape(-1, 2)
        following = dict(zip(pairs.min(1).tolist(), (pairs.max(1) - len(heads)).tolist(), strict=True))
        points = np.stack(np.divmod(np.stack([tails, heads], 1), _COLUMN), 2).astype(float)
        rings = []
        while following:
            edge, ring = next(iter(following)), []
            while edge in following:
                ring.append(edge := following.pop(edge))
            corners = points[ring].reshape(-1, 2)
            rings.append(corners[(np.roll(corners, 1, 0) != np.roll(corners, -1, 0)).all(1)])
        return rings

    def to_rle(self, height: int, width: int) -> dict[str, Any]:
        """COCO's compressed run lengths, for an image of this size."""
        lengths = self._lengths(height, width)
        lengths[3:] = lengths[3:] - lengths[1:-2]
        letters = bytearray()
        for (
            value
        ) in lengths.tolist():  # signed, five bits to a letter, of which the sixth says that more follow
            while not -16 <= value < 16:
                letters.append(80 + (value & 31))
                value >>= 5
            letters.append(48 + (value & 31))
        return {"size": [height, width], "counts": letters.decode()}

    def to_text(self) -> str:
        """Each run as its column, its first row and the row after its last."""
        x, y = np.divmod(self.runs, _COLUMN)
        return " ".join(map(str, np.column_stack([x[:, 0], y]).ravel().tolist()))

    @classmethod
    def from_text(cls, text: str) -> "Mask":
        """What `to_text` gave. Other text raises `ValueError`."""
        numbers = np.array(text.split(), np.int64).reshape(-1, 3)
        return cls.union([cls(numbers[:, :1] * _COLUMN + numbers[:, 1:])])

    def _lengths(self, height: int, width: int) -> np.ndarray:
        """Of the runs outside and inside the mask in turn, through all columns of an image."""
        x, y = np.divmod(self.runs.ravel(), _COLUMN)
        ends = x * height + y
        if (y == height).any():  # a run may go on in the next column, and pycocotools stops at a length of 0
            ends = self._covered([ends.reshape(-1, 2)], 1).runs.ravel()
        ends = np.concatenate([[0], ends[ends < height * width], [height * width]])
        return ends[1:] - ends[:-1]


class Shape(Protocol):
    """What a detection's box cuts its mask from. Most are never asked, and so do nothing until then."""

    def within(self, box: Sequence[float] | np.ndarray) -> Mask:
        """Its pixels within the corners `box`."""


class LogitMap:
    """The pixels of a window at which one class's logits, resized bilinearly, are above 0.

    Args:
        logits: h×w. Only the rows and columns that have a value above 0, or lie next to one, are kept.
        size: the window's height and width.
        steps: the cells to a pixel of the window, down and across.
        starts: where the window's top and left lie, in cells.
    """

    def __init__(
        self,
        logits: np.ndarray,
        size: tuple[int, int],
        steps: Iterable[float],
        starts: Iterable[float] = (0, 0),
    ) -> None:
        positive = logits > 0
        self._axes = list(zip((positive.any(1), positive.any(0)), size, steps, starts, strict=True))
        self._logits = logits[np.ix_(*(_widened(live) for live, *_ in self._axes))]

    def within(self, box: Sequence[float] | np.ndarray) -> Mask:
        """Its pixels within the corners `box`."""
        return self._mask.within(box) if self._mask else self._mask

    @cached_property
    def _mask(self) -> Mask:
        if not self._logits.size:
            return Mask.union([])
        (rows, above, below, down), (columns, left, right, across) = (_samples(*own) for own in self._axes)
        tall = self._logits[above].T * (1 - down) + self._logits[below].T * down
        runs, count = [np.empty((0, 2), np.int64)], _STRIP // (len(rows) + 1) + 1
        for start in range(0, len(columns), count):
            part = np.s_[start : start + count]
            values = tall[left[part]] * (1 - across[part, None]) + tall[right[part]] * across[part, None]
            x, y = np.divmod(Mask.of_pixels(values.T > 0, start).runs, _COLUMN)
            runs.append(columns[x] * _COLUMN + rows[y - [0, 1]] + [0, 1])
        return Mask(np.concatenate(runs))


@dataclass(frozen=True)
class Joined:
    """The shapes of one defect in several tiles, each with the left and top of its tile."""

    parts: Sequence[tuple[Shape, int, int]]

    def within(self, box: Sequence[float] | np.ndarray) -> Mask:
        """The pixels of any of them, within the corners `box`."""
        masks = [shape.within(np.subtract(box, (x, y, x, y))).moved(x, y) for shape, x, y in self.parts]
        return masks[0] if len(masks) == 1 else Mask.union(masks)


def pixel_box(box: Sequence[float] | np.ndarray) -> list[int]:
    """Whole corners around the pixels whose centres lie within the corners `box`."""
    return [max(0, math.ceil(value - 0.5)) for value in box]


def box_polygon(box: np.ndarray) -> np.ndarray:
    """The 4×2 points around the corners (x0, y0, x1, y1)."""
    return box[[[0, 1], [2, 1], [2, 3], [0, 3]]]


def signed_area(ring: np.ndarray) -> float:
    """The area within K×2 points: above 0 for a piece in `Mask.polygons`, and below 0 for a hole."""
    x, y = (ring - ring[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def _widened(flags: np.ndarray) -> np.ndarray:
    return np.convolve(flags, [True] * 3)[1:-1]


def _samples(live: np.ndarray, size: int, step: float, start: float) -> tuple[np.ndarray, ...]:
    """Along one axis of a `LogitMap`: the pixels to look at, both their kept cells, and the second's weight.

    They are those that touch a `live` cell and one more on either side, at which every run ends.
    """
    places = ((np.arange(size) + 0.5) * step + start - 0.5).clip(0, len(live) - 1)
    first = places.astype(int)
    second = np.minimum(first + 1, len(live) - 1)
    pixels = np.flatnonzero(_widened(live[first] | live[second]))
    kept = np.maximum(_widened(live).cumsum() - 1, 0)
    return pixels, kept[first[pixels]], kept[second[pixels]], (places - first)[pixels].astype(np.float32)


def _crossings(polygon: np.ndarray, height: int, width: int) -> np.ndarray:
    """The rising numbers of the pixels at which a polygon's edges cross the middle of each column."""
    start = np.trunc(np.asarray(polygon, float) * _FINE + 0.5)
    end = np.roll(start, -1, 0)
    steep = np.less(*abs(end - start).T)
    # Each edge is followed along its longer side from its lower end, so its direction does not matter.
    back = np.where(steep, start[:, 1] > end[:, 1], start[:, 0] > end[:, 0])[:, None]
    start, end = np.where(back, end, start), np.where(back, start, end)
    middle = _FINE // 2
    first, last = (
        np.ceil((np.sort([start[:, 0], end[:, 0]], 0) - middle) / _FINE).clip(0, width).astype(np.int64)
    )
    edge = np.arange(len(start)).repeat(last - first)
    column = np.arange(len(edge)) + (last - (last - first).cumsum())[edge]
    (x, y), (across, down), line = start[edge].T, (end - start)[edge].T, column * _FINE + middle
    with np.errstate(divide="ignore", invalid="ignore"):
        shallow = np.trunc(y + down / across * (line - x + (down < 0)) + 0.5)
        steps = np.round((line + 0.5 - x) * down / across)
        passed = (np.trunc(x + across / down * steps + 0.5) > line) == (across > 0)
    row = np.ceil((np.where(steep[edge], y + steps - passed, shallow) - middle) / _FINE).clip(0, height)
    return np.sort(column * _COLUMN + row.astype(np.int64))
