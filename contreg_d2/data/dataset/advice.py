"""Settings that follow from the data: from the sizes of images and boxes, and from their pixels."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from contreg_d2.data.records import ImageRecord
from contreg_d2.runtime.imaging.decoding import decode, read_header
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS, Levels, own_range, read_image, with_width

_SHORTER_SIDE = 14  # pixels that nine boxes in ten should keep
_SHORTER_SIDE_IN_A_CLASS = 4  # likewise within each class, so that a rare thin kind does not vanish
_THICKNESS = 3  # likewise of shapes, since a slanted scratch is far thinner than its box
_SHARP_SHORTER_SIDE = 28  # likewise of boxes whose edges the shrinking would blur
_EDGE_WIDTH = 3  # pixels: an edge that is shrunk to less loses its exact place
_NEEDS_STRIDE_4 = (12, 6)  # shorter sides below these, overall and within a class
_NEEDS_STRIDE_32 = 96  # longer sides above this
_SMALLEST_SIZE = 160
_LARGEST_CROP = 256
_NATIVE_TILES = (192, 640)
_LARGEST_WHOLE = 512  # where the other choice is tiles at a given scale
_SCALE_STEPS = 16
_ELONGATED = 1.5  # the ratio of sides from which a box has a direction
_ALIKE = 2.5  # the ratio of the ninth to the first decile of sizes
_FEWEST_QUERIES = 20
_MEASURED_IMAGES = 64
_IMAGES_FOR_EDGES = 16
_SURROUND = 4  # pixels


@dataclass(frozen=True)
class Advice:
    """How a data set should meet the network. Sides are in the network's pixels, after any scaling."""

    size: int  # INPUT.SIZE: the longer side of a resized image, or the side of a crop
    tiled: bool
    queries: int  # MODEL.DETR.NUM_QUERIES
    most_boxes: int  # in one input of the network: an image or a crop
    scale: float = 1.0  # INPUT.TILING.SCALE
    strides: tuple[int, ...] = (8, 16, 32)  # of the pyramid's levels that the boxes need
    boxes_fit: bool = True  # whether nineteen boxes in twenty fit into one input
    boxes_vanish: bool = False  # whether a tenth of a class is shrunk to under 2 px

    def settings(self) -> dict[str, str]:
        """Each advised `KEY VALUE`, with its reason."""
        if self.tiled:
            lines = {
                f"INPUT.SIZE {self.size}": "the side of the crops to train on",
                "INPUT.TILING.MODE on": "whole images would be slow, or would shrink the small boxes too far",
                f"INPUT.TILING.SCALE {self.scale:g}": "the least that keeps the small boxes distinct",
            }
        else:
            lines = {
                f"INPUT.SIZE {self.size}": "the longer side of a resized image",
                "INPUT.TILING.MODE off": "whole images at this size keep the boxes visible",
            }
        most = f"the most boxes in {'a crop' if self.tiled else 'an image'} is {self.most_boxes}"
        return lines | {f"MODEL.DETR.NUM_QUERIES {self.queries}": most}


def advise(
    records: list[ImageRecord],
    *,
    scale: float = 1.0,
    size: int = 0,
    tiled: bool | None = None,
    masks: bool = False,
    edge_width: float = math.inf,
) -> Advice:
    """The smallest input in which the boxes stay visible. docs/training.md describes the choices.

    Args:
        scale: by how much an image is resized before it is cropped, or 0 to choose that too.
        size, tiled: the user's own choices, which the rest then follows.
        masks: whether the shapes must stay visible too.
        edge_width: from `measure_edge_width`. Small boxes with sharp edges are shrunk less.
    """
    targets = [record.boxes[~record.crowd] for record in records]
    boxes = np.concatenate([np.zeros((0, 4)), *targets])
    image_sides = np.array([max(record.width, record.height) for record in records] or [0])
    if not len(boxes):
        whole = _round_up(min(float(np.median(image_sides)), _LARGEST_WHOLE), 32)
        return Advice(size or max(_SMALLEST_SIZE, whole), bool(tiled), _FEWEST_QUERIES, 0, scale or 1.0)
    classes = np.concatenate([record.classes[~record.crowd] for record in records])
    own_image = np.repeat(image_sides, [len(each) for each in targets])
    shorter, longer = np.sort(boxes[:, 2:] - boxes[:, :2]).T
    thickness = np.concatenate(list(map(_thicknesses, records))) if masks else np.inf
    sharpness = min(1.0, _EDGE_WIDTH / edge_width)

    def enough(units: np.ndarray | float) -> float:
        """The least factor, times `units` for each box, that keeps the boxes visible. None is enlarged."""
        overall, within = (
            units * (side / shorter).clip(max=1) for side in (_SHORTER_SIDE, _SHORTER_SIDE_IN_A_CLASS)
        )
        overall = np.maximum(overall, units * (_SHARP_SHORTER_SIDE / shorter).clip(max=sharpness))
        within = np.maximum(within, units * _THICKNESS / np.maximum(thickness, _THICKNESS))
        return max(_ninetieth(overall), _ninetieth(within, classes))

    # A twentieth less costs no accuracy that one could measure, and a step up in size costs much time.
    whole = max(_SMALLEST_SIZE, _round_up(0.95 * enough(own_image), 32))
    if scale:
        crop = int(np.clip(_round_up(1.5 * scale * _ninetieth(longer), 32), *_NATIVE_TILES))
        crops_pay = whole > max(_LARGEST_WHOLE, crop)
    else:
        scale = _round_up(enough(1.0) * _SCALE_STEPS, 1) / _SCALE_STEPS
        crop = int(np.clip(_round_up(1.5 * scale * _ninetieth(longer), 32), _SMALLEST_SIZE, _LARGEST_CROP))
        crops_pay = whole > 1.25 * crop
    tiled = crops_pay if tiled is None else tiled
    size = size or (crop if tiled else whole)

    factors = scale if tiled else size / own_image
    shrunk = np.where(factors < 0.9, shorter * factors, _SHORTER_SIDE)
    shorter, longer = shorter * factors, longer * factors
    smallest = (-_ninetieth(-shorter), -_ninetieth(-shorter, classes))
    fine = any(side < limit for side, limit in zip(smallest, _NEEDS_STRIDE_4, strict=True))
    coarse = _ninetieth(longer, classes) > _NEEDS_STRIDE_32
    most = max(_most_in_a_tile(each * scale, size) if tiled else len(each) for each in targets)
    return Advice(
        size=size,
        tiled=tiled,
        queries=max(_FEWEST_QUERIES, _round_up(2 * most, 10)),
        most_boxes=most,
        scale=scale if tiled else 1.0,
        strides=(*[4] * fine, 8, 16, *[32] * coarse),
        boxes_fit=bool(np.percentile(longer, 95) <= size),
        boxes_vanish=-_ninetieth(-shrunk, classes) < 2,
    )


def _thicknesses(record: ImageRecord) -> np.ndarray:
    """Twice each target's area over its perimeter, which is a scratch's width. Infinite without a shape."""
    values = np.full(len(record.boxes), np.inf)
    for index, polygons in enumerate(record.outlines or []):
        rings = [points.astype(np.float32) for points in polygons]
        if perimeter := sum(cv2.arcLength(ring, closed=True) for ring in rings):
            values[index] = 2 * sum(map(cv2.contourArea, rings)) / perimeter
    return values[~record.crowd]


def direction_tells_classes(records: list[ImageRecord]) -> bool:
    """Whether one class mostly lies and another mostly stands, so that a turn could swap the two."""
    boxes = np.concatenate([np.zeros((0, 4)), *(record.boxes for record in records)])
    classes = np.concatenate([np.zeros(0), *(record.classes for record in records)])
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    return all(
        any(np.mean(directed[classes == label]) >= 0.75 for label in np.unique(classes))
        for directed in (widths >= _ELONGATED * heights, heights >= _ELONGATED * widths)
    )


def sizes_are_alike(records: list[ImageRecord]) -> bool:
    """Whether the boxes are all of about one size, as under a fixed camera and a fixed labelling margin."""
    boxes = np.concatenate([np.zeros((0, 4)), *(record.boxes[~record.crowd] for record in records)])
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    return bool(len(sides)) and _ninetieth(sides) <= _ALIKE * -_ninetieth(-sides)


def _ninetieth(values: np.ndarray, classes: np.ndarray | None = None) -> float:
    """The 90th percentile or, with `classes`, the highest of any class."""
    parts = [values] if classes is None else [values[classes == label] for label in np.unique(classes)]
    return max(float(np.percentile(part, 90)) for part in parts)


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


def measure_edge_width(
    records: list[ImageRecord], intensity_range: Levels = None, max_pixels: int = DEFAULT_MAX_PIXELS
) -> float:
    """The pixels that the edges in and around the smaller boxes take to rise. A perfect step takes 2.

    Grain counts as detail, which errs on the side of the larger scale.
    """
    boxes = [(record, box) for record in records for box in record.boxes[~record.crowd]]
    boxes.sort(key=lambda pair: (min(pair[1][2:] - pair[1][:2]), pair[0].name))
    smaller, widths = boxes[: math.ceil(len(boxes) / 4)], []
    for record, box in smaller[:: math.ceil(len(smaller) / _IMAGES_FOR_EDGES) or 1]:
        x0, y0, x1, y1 = (box + np.repeat([-_SURROUND, _SURROUND], 2)).clip(0).astype(int)
        patch = read_image(record.path, intensity_range, max_pixels)[y0:y1, x0:x1].mean(2)
        slopes = np.hypot(*(cv2.Sobel(patch, -1, *axes, scale=1 / 8) for axes in ((1, 0), (0, 1))))
        if steepest := np.percentile(slopes, 98):
            widths.append(max(2, np.ptp(np.percentile(patch, (2, 98))) / steepest))
    return float(np.median(widths or [math.inf]))


def measure_intensity_range(
    records: list[ImageRecord], max_pixels: int = DEFAULT_MAX_PIXELS
) -> tuple[float, float] | None:
    """One window that spans the images deeper than 8 bits, or None if there are none."""
    deep = sorted(record.path for record in records if read_header(record.path, max_pixels).deep)
    if not deep:
        return None
    chosen = np.linspace(0, len(deep) - 1, min(len(deep), _MEASURED_IMAGES)).round().astype(int)
    lows, highs = zip(*(own_range(decode(deep[index], max_pixels)) for index in chosen), strict=True)
    return with_width(min(lows), max(highs))
