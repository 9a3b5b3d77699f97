"""Settings that follow from the sizes of images and boxes."""

import math
from dataclasses import dataclass

import numpy as np

from contreg_d2.data.records import ImageRecord

_SMALLEST_BOX = 20  # pixels that the small boxes should keep across
_LARGEST_WHOLE = 512
_SMALLEST_WHOLE = 160
_TILE_SIDES = (192, 640)
_FEWEST_QUERIES = 20


@dataclass(frozen=True)
class Advice:
    size: int  # INPUT.SIZE: the longer side of a resized image, or the side of a tile
    tiled: bool
    queries: int  # MODEL.DETR.NUM_QUERIES
    most_boxes: int  # in one input of the network: an image or a tile


def advise(records: list[ImageRecord]) -> Advice:
    """The smallest input in which nine boxes in ten stay 20 pixels across, or as large as they were."""
    targets = [record.boxes[~record.crowd] for record in records]
    boxes = np.concatenate([np.zeros((0, 4)), *targets])
    sides = boxes[:, 2:] - boxes[:, :2]
    image_side = float(np.median([max(record.width, record.height) for record in records] or [0]))
    if len(boxes):
        needed = image_side * min(1.0, _SMALLEST_BOX / float(np.percentile(np.sqrt(sides.prod(1)), 10)))
        tile = int(np.clip(_round_up(1.5 * float(np.percentile(sides.max(1), 90)), 32), *_TILE_SIDES))
    else:
        needed = tile = min(int(image_side), _LARGEST_WHOLE)
    tiled = needed > _LARGEST_WHOLE and tile < needed
    size = tile if tiled else max(_SMALLEST_WHOLE, _round_up(needed, 32))
    most = max((_most_in_a_tile(each, size) if tiled else len(each) for each in targets), default=0)
    return Advice(size, tiled, max(_FEWEST_QUERIES, _round_up(2 * most, 10)), most)


def _round_up(value: float, step: int) -> int:
    return step * math.ceil(round(value / step, 9))


def _most_in_a_tile(boxes: np.ndarray, side: int) -> int:
    """The most boxes that a square touches, wherever it lies."""
    most = 0
    # A square touches a box when its corner is in the box widened by `side` to the left and top.
    starts, ends = boxes[:, :2] - side, boxes[:, 2:]
    for x in np.unique(starts[:, 0]):
        column = (starts[:, 0] <= x) & (x < ends[:, 0])
        if np.count_nonzero(column) > most:
            tops, bottoms = np.sort(starts[column, 1]), np.sort(ends[column, 1])
            touched = np.arange(1, len(tops) + 1) - np.searchsorted(bottoms, tops, side="right")
            most = max(most, int(touched.max()))
    return most
