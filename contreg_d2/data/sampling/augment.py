"""Augmentations. Each takes samples and returns a new one, with labels and fill pixels kept track of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.ndimage import map_coordinates

from contreg_d2.data.records import clip_polygon
from contreg_d2.runtime.outlines import box_polygon
from contreg_d2.runtime.pipeline import Window

FILL = 114
NOT_A_TARGET = -1
_PASTE_TRIES = 10
_WARP_CELL, _WARP_SHIFT = 48, 4.8  # pixels: between the random shifts, and their standard deviation
_WARP_STEP = 6  # pixels between the points of an outline, so that its sides can bend
_WARP_SLOPE = 0.7  # the most that a shift changes from pixel to pixel; at 1 the picture would fold
_WARP_ROUNDS = 12


@dataclass(frozen=True)
class Sample:
    """One picture with its labels, on its way through the augmentations."""

    pixels: np.ndarray  # H×W×3 uint8
    valid: np.ndarray  # H×W bool, false on fill
    boxes: np.ndarray  # N×4 corners, inside the picture
    classes: np.ndarray  # N; NOT_A_TARGET for a crowd region
    uncut_areas: np.ndarray  # N: each box's area before anything cut it
    outlines: Sequence[
        Sequence[np.ndarray]
    ]  # N lists of K×2 polygons, empty where a box is all that is known
    certainties: np.ndarray | None = None  # N, where the boxes are a teacher's

    def targets(self, min_visible: float) -> np.ndarray:
        """N bool: the boxes to detect. The others are remnants, which only lower the continuity weight."""
        sides = self.boxes[:, 2:] - self.boxes[:, :2]
        return (self.classes != NOT_A_TARGET) & (sides.prod(1) >= min_visible * self.uncut_areas * (1 - 1e-9))


def clip_boxes(sample: Sample) -> Sample:
    """The sample with its boxes and outlines cut to the picture, and those outside it dropped."""
    height, width = sample.valid.shape
    boxes = sample.boxes.clip(0, [width, height, width, height])
    # Detectors work in float32, where a thinner sliver has no width.
    kept = np.flatnonzero((boxes[:, 2:] - boxes[:, :2] > 0.01).all(1)).tolist()
    return _with_points(_only(replace(sample, boxes=boxes), kept), lambda p: clip_polygon(p, width, height))


def _with_points(sample: Sample, move: Callable[[np.ndarray], np.ndarray]) -> Sample:
    return replace(sample, outlines=[list(map(move, polygons)) for polygons in sample.outlines])


def _only(sample: Sample, kept: list[int]) -> Sample:
    certainties = None if sample.certainties is None else sample.certainties[kept]
    boxes, classes, areas = sample.boxes[kept], sample.classes[kept], sample.uncut_areas[kept]
    outlines = [sample.outlines[index] for index in kept]
    return Sample(sample.pixels, sample.valid, boxes, classes, areas, outlines, certainties)


def transpose(sample: Sample) -> Sample:
    """The sample mirrored about its diagonal."""
    return _moved(sample, sample.pixels.swapaxes(0, 1), sample.valid.T, lambda points: points[:, ::-1])


def flip_horizontally(sample: Sample) -> Sample:
    """The sample with left and right swapped."""
    pixels, valid = cv2.flip(sample.pixels, 1), np.fliplr(sample.valid)
    return _moved(sample, pixels, valid, lambda points: points * (-1, 1) + (valid.shape[1], 0))


def flip_vertically(sample: Sample) -> Sample:
    """The sample with top and bottom swapped."""
    pixels, valid = cv2.flip(sample.pixels, 0), np.flipud(sample.valid)
    return _moved(sample, pixels, valid, lambda points: points * (1, -1) + (0, valid.shape[0]))


def _moved(
    sample: Sample, pixels: np.ndarray, valid: np.ndarray, move: Callable[[np.ndarray], np.ndarray]
) -> Sample:
    """The sample's labels on another picture. `move` takes K×2 points there, and keeps boxes upright."""
    boxes = np.sort(move(sample.boxes.reshape(-1, 2)).reshape(-1, 2, 2), 1).reshape(-1, 4)
    return _with_points(replace(sample, pixels=pixels, valid=valid, boxes=boxes), move)


def _shifted(sample: Sample, x: int, y: int) -> Sample:
    return _moved(sample, sample.pixels, sample.valid, lambda points: points + np.array([x, y]))


def quarter_turn(sample: Sample, clockwise: bool) -> Sample:
    """The sample turned by 90 degrees."""
    return (flip_horizontally if clockwise else flip_vertically)(transpose(sample))


def squeeze(sample: Sample, factor: float, axis: int) -> Sample:
    """The sample with its width, for `axis` 0, or its height multiplied by `factor`."""
    before = np.array(sample.valid.shape[::-1])
    after = np.where(np.arange(2) == axis, before * factor, before).round().clip(1).astype(int)
    pixels, valid = (
        cv2.resize(each, after.tolist()) for each in (sample.pixels, sample.valid.view(np.uint8))
    )
    moved = _moved(sample, pixels, valid > 0, lambda points: points * (after / before))
    return replace(moved, uncut_areas=sample.uncut_areas * (after / before).prod())


def warp(sample: Sample, rng: np.random.Generator) -> Sample:
    """The sample bent smoothly, which gives its defects new shapes. What lies at an edge stays at it."""
    height, width = sample.valid.shape
    shifts = np.stack([_shifts_across(height, width, rng), _shifts_across(width, height, rng).T], 2)
    shifts /= max(1, *(abs(np.diff(shifts, axis=axis)).max(initial=0) / _WARP_SLOPE for axis in (0, 1)))
    sources = np.stack(np.meshgrid(np.arange(width), np.arange(height)), 2).astype(np.float32) + shifts
    pixels, valid = (
        cv2.remap(each, sources[..., 0], sources[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for each in (sample.pixels, sample.valid.view(np.uint8))
    )

    def move(polygon: np.ndarray) -> np.ndarray:
        points = moved = _subdivided(polygon)
        for _ in range(_WARP_ROUNDS):  # the shifts say where a pixel comes from, and not where it goes
            at = moved.T[::-1] - 0.5
            moved = points - np.transpose(
                [map_coordinates(own, at, order=1, mode="nearest") for own in shifts.transpose(2, 0, 1)]
            )
        return moved

    outlines, boxes = [list(map(move, polygons)) for polygons in sample.outlines], sample.boxes.astype(float)
    for box, before, after in zip(boxes, sample.outlines, outlines, strict=True):
        if before:  # the box keeps the margin that it had around the outline
            box += _bounds(after) - _bounds(before)
        else:
            box[:] = _bounds([move(box_polygon(box))])
    growth = (boxes[:, 2:] - boxes[:, :2]).prod(1) / (sample.boxes[:, 2:] - sample.boxes[:, :2]).prod(1)
    bent = replace(sample, pixels=pixels, valid=valid > 0, boxes=boxes, outlines=outlines)
    return clip_boxes(replace(bent, uncut_areas=sample.uncut_areas * growth))


def _shifts_across(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """H×W smooth random shifts along x, which fade out towards the left and the right edge."""
    coarse = rng.normal(0, _WARP_SHIFT, (height // _WARP_CELL + 2, width // _WARP_CELL + 2))
    coarse[:, [0, -1]] = 0
    fade = (np.minimum(np.arange(width), np.arange(width)[::-1]) / (_WARP_CELL / 2)).clip(max=1)
    return (cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC) * fade).astype(np.float32)


def _subdivided(polygon: np.ndarray) -> np.ndarray:
    ring = np.vstack([polygon, polygon[:1]])
    ends = np.append(0, np.ceil(np.hypot(*np.diff(ring, axis=0).T) / _WARP_STEP).clip(1).cumsum())
    return np.stack([np.interp(np.arange(ends[-1]), ends, along) for along in ring.T], 1)


def _bounds(polygons: Sequence[np.ndarray]) -> np.ndarray:
    points = np.concatenate(polygons)
    return np.append(points.min(0), points.max(0))


def relight(sample: Sample, brightness: float, contrast: float) -> Sample:
    """Multiply the distance from the mean by `contrast`, then everything by `brightness`."""
    mean = sum(cv2.sumElems(sample.pixels)) / sample.pixels.size
    table = (((np.arange(256) - mean) * contrast + mean) * brightness).round().clip(0, 255).astype(np.uint8)
    return replace(sample, pixels=cv2.LUT(sample.pixels, table))


def collage(parts: Sequence[tuple[Sample, int, int]], height: int, width: int) -> Sample:
    """Samples on a canvas of fill, each with its top left corner at its (x, y), which may be outside."""
    pixels, valid = np.full((height, width, 3), FILL, np.uint8), np.zeros((height, width), bool)
    for sample, x, y in parts:
        right, bottom = min(x + sample.valid.shape[1], width), min(y + sample.valid.shape[0], height)
        target = Window(max(x, 0), max(y, 0), right, bottom)
        source = Window(target.x0 - x, target.y0 - y, right - x, bottom - y)
        target.cut(pixels)[:], target.cut(valid)[:] = source.cut(sample.pixels), source.cut(sample.valid)
    return clip_boxes(_with_boxes_of([_shifted(*part) for part in parts], pixels, valid))


def mosaic(samples: Sequence[Sample], size: int, rng: np.random.Generator) -> Sample:
    """Four samples that meet at a random point of a square."""
    x, y = rng.integers(size // 4, 3 * size // 4, 2, endpoint=True).tolist()
    parts = [
        (sample, x - sample.valid.shape[1] * left, y - sample.valid.shape[0] * above)
        for sample, (left, above) in zip(samples, [(1, 1), (0, 1), (1, 0), (0, 0)], strict=True)
    ]
    return collage(parts, size, size)


def mixup(first: Sample, second: Sample) -> Sample:
    """The mean of two samples where neither is fill, with the boxes of both."""
    height, width = np.maximum(first.valid.shape, second.valid.shape).tolist()
    first, second = (collage([(sample, 0, 0)], height, width) for sample in (first, second))
    pixels = ((first.pixels.astype(np.uint16) + second.pixels) // 2).astype(np.uint8)
    for present, absent in ((first, second), (second, first)):
        cv2.copyTo(present.pixels, (~absent.valid).view(np.uint8), pixels)
    return _with_boxes_of([first, second], pixels, first.valid | second.valid)


def copy_paste(sample: Sample, donor: Sample, min_visible: float, rng: np.random.Generator) -> Sample:
    """Paste each target of `donor` that overlaps no other box onto free surface, if there is room."""
    for index in np.flatnonzero(donor.targets(min_visible)).tolist():
        box = donor.boxes[index]
        source = Window(*np.floor(box[:2]).astype(int).tolist(), *np.ceil(box[2:]).astype(int).tolist())
        patch = source.cut(donor.pixels)
        if touches(donor.boxes, box).sum() > 1 or (spot := _free_spot(sample, patch.shape, rng)) is None:
            continue
        pixels = sample.pixels.copy()
        spot.cut(pixels)[:] = patch
        pasted = _shifted(_only(donor, [index]), spot.x0 - source.x0, spot.y0 - source.y0)
        sample = _with_boxes_of([sample, pasted], pixels, sample.valid)
    return sample


def touches(boxes: np.ndarray, other: np.ndarray | Window) -> np.ndarray:
    """N bool: the boxes that share any area with `other`."""
    return ((boxes[:, :2] < other[2:]) & (boxes[:, 2:] > other[:2])).all(1)


def _free_spot(sample: Sample, shape: tuple[int, ...], rng: np.random.Generator) -> Window | None:
    room = np.subtract(sample.valid.shape, shape[:2])
    for _ in range(_PASTE_TRIES if room.min() >= 0 else 0):
        y, x = rng.integers(0, room, endpoint=True).tolist()
        spot = Window(x, y, x + shape[1], y + shape[0])
        if spot.cut(sample.valid).all() and not touches(sample.boxes, spot).any():
            return spot
    return None


def _with_boxes_of(samples: Sequence[Sample], pixels: np.ndarray, valid: np.ndarray) -> Sample:
    boxes = np.concatenate([sample.boxes for sample in samples])
    classes = np.concatenate([sample.classes for sample in samples])
    uncut_areas = np.concatenate([sample.uncut_areas for sample in samples])
    outlines = [polygons for sample in samples for polygons in sample.outlines]
    certainties = None
    if any(sample.certainties is not None for sample in samples):
        each = [np.ones(len(own.boxes)) if own.certainties is None else own.certainties for own in samples]
        certainties = np.concatenate(each)
    return Sample(pixels, valid, boxes, classes, uncut_areas, outlines, certainties)


def rescale(pixels: np.ndarray, scale: float) -> np.ndarray:
    """A copy of an H×W×C image, `scale` times as large. The runtime's own gives the same pixels."""
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=method).reshape(height, width, -1)
