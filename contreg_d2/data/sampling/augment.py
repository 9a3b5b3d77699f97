"""Augmentations. Each takes samples and returns a new one, with boxes and fill pixels kept track of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from contreg_d2.runtime.pipeline import Window

FILL = 114
NOT_A_TARGET = -1
_PASTE_TRIES = 10


@dataclass(frozen=True)
class Sample:
    """One picture with its labels, on its way through the augmentations."""

    pixels: np.ndarray  # H×W×3 uint8
    valid: np.ndarray  # H×W bool, false on fill
    boxes: np.ndarray  # N×4 corners, inside the picture
    classes: np.ndarray  # N; NOT_A_TARGET for a crowd region
    uncut_areas: np.ndarray  # N: each box's area before anything cut it
    regions: np.ndarray | None = None  # H×W bool, true on the defects' own pixels, if those are wanted
    certainties: np.ndarray | None = None  # N, where the boxes are a teacher's

    def targets(self, min_visible: float) -> np.ndarray:
        """N bool: the boxes to detect. The others are remnants, which only lower the continuity weight."""
        sides = self.boxes[:, 2:] - self.boxes[:, :2]
        return (self.classes != NOT_A_TARGET) & (sides.prod(1) >= min_visible * self.uncut_areas * (1 - 1e-9))


def clip_boxes(sample: Sample) -> Sample:
    """The sample with its boxes cut to the picture, and those outside it dropped."""
    height, width = sample.valid.shape
    boxes = sample.boxes.clip(0, [width, height, width, height])
    # Detectors work in float32, where a thinner sliver has no width.
    return _only(replace(sample, boxes=boxes), (boxes[:, 2:] - boxes[:, :2] > 0.01).all(1))


def _only(sample: Sample, kept: np.ndarray | list[int]) -> Sample:
    certainties = None if sample.certainties is None else sample.certainties[kept]
    boxes, classes, areas = sample.boxes[kept], sample.classes[kept], sample.uncut_areas[kept]
    return replace(sample, boxes=boxes, classes=classes, uncut_areas=areas, certainties=certainties)


def transpose(sample: Sample) -> Sample:
    """The sample mirrored about its diagonal."""
    return _moved(sample, sample.pixels.swapaxes(0, 1), sample.boxes[:, [1, 0, 3, 2]], np.transpose)


def flip_horizontally(sample: Sample) -> Sample:
    """The sample with left and right swapped."""
    boxes = sample.boxes.copy()
    boxes[:, [0, 2]] = sample.valid.shape[1] - boxes[:, [2, 0]]
    return _moved(sample, cv2.flip(sample.pixels, 1), boxes, np.fliplr)


def flip_vertically(sample: Sample) -> Sample:
    """The sample with top and bottom swapped."""
    boxes = sample.boxes.copy()
    boxes[:, [1, 3]] = sample.valid.shape[0] - boxes[:, [3, 1]]
    return _moved(sample, cv2.flip(sample.pixels, 0), boxes, np.flipud)


def _moved(
    sample: Sample, pixels: np.ndarray, boxes: np.ndarray, move: Callable[[np.ndarray], np.ndarray]
) -> Sample:
    regions = None if sample.regions is None else move(sample.regions)
    return replace(sample, pixels=pixels, valid=move(sample.valid), boxes=boxes, regions=regions)


def quarter_turn(sample: Sample, clockwise: bool) -> Sample:
    """The sample turned by 90 degrees."""
    return (flip_horizontally if clockwise else flip_vertically)(transpose(sample))


def squeeze(sample: Sample, factor: float, axis: int) -> Sample:
    """The sample with its width, for `axis` 0, or its height multiplied by `factor`."""
    before = np.array(sample.valid.shape[::-1])
    after = np.where(np.arange(2) == axis, before * factor, before).round().clip(1).astype(int)
    pixels, boxes = cv2.resize(sample.pixels, after.tolist()), sample.boxes * np.tile(after / before, 2)
    moved = _moved(sample, pixels, boxes, lambda mask: cv2.resize(mask.view(np.uint8), after.tolist()) > 0)
    return replace(moved, uncut_areas=sample.uncut_areas * (after / before).prod())


def relight(sample: Sample, brightness: float, contrast: float) -> Sample:
    """Multiply the distance from the mean by `contrast`, then everything by `brightness`."""
    mean = sum(cv2.sumElems(sample.pixels)) / sample.pixels.size
    table = (((np.arange(256) - mean) * contrast + mean) * brightness).round().clip(0, 255).astype(np.uint8)
    return replace(sample, pixels=cv2.LUT(sample.pixels, table))


def collage(parts: Sequence[tuple[Sample, int, int]], height: int, width: int) -> Sample:
    """Samples on a canvas of fill, each with its top left corner at its (x, y), which may be outside."""
    pixels, valid = np.full((height, width, 3), FILL, np.uint8), np.zeros((height, width), bool)
    regions = None if parts[0][0].regions is None else np.zeros_like(valid)
    for sample, x, y in parts:
        right, bottom = min(x + sample.valid.shape[1], width), min(y + sample.valid.shape[0], height)
        target = Window(max(x, 0), max(y, 0), right, bottom)
        source = Window(target.x0 - x, target.y0 - y, right - x, bottom - y)
        target.cut(pixels)[:], target.cut(valid)[:] = source.cut(sample.pixels), source.cut(sample.valid)
        if regions is not None and sample.regions is not None:
            target.cut(regions)[:] = source.cut(sample.regions)
    moved = [replace(sample, boxes=sample.boxes + np.array([x, y, x, y])) for sample, x, y in parts]
    return clip_boxes(_with_boxes_of(moved, pixels, valid, regions))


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
    regions = None if first.regions is None or second.regions is None else first.regions | second.regions
    return _with_boxes_of([first, second], pixels, first.valid | second.valid, regions)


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
        regions = None if sample.regions is None else sample.regions.copy()
        if regions is not None and donor.regions is not None:
            spot.cut(regions)[:] = source.cut(donor.regions)
        moved = box + np.tile([spot.x0 - source.x0, spot.y0 - source.y0], 2)
        pasted = replace(_only(donor, [index]), boxes=moved[None])
        sample = _with_boxes_of([sample, pasted], pixels, sample.valid, regions)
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


def _with_boxes_of(
    samples: Sequence[Sample], pixels: np.ndarray, valid: np.ndarray, regions: np.ndarray | None
) -> Sample:
    boxes = np.concatenate([sample.boxes for sample in samples])
    classes = np.concatenate([sample.classes for sample in samples])
    uncut_areas = np.concatenate([sample.uncut_areas for sample in samples])
    certainties = None
    if any(sample.certainties is not None for sample in samples):
        each = [np.ones(len(own.boxes)) if own.certainties is None else own.certainties for own in samples]
        certainties = np.concatenate(each)
    return Sample(pixels, valid, boxes, classes, uncut_areas, regions, certainties)


def rescale(pixels: np.ndarray, scale: float) -> np.ndarray:
    """A copy of an H×W×C image, `scale` times as large. The runtime's own gives the same pixels."""
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=method).reshape(height, width, -1)
