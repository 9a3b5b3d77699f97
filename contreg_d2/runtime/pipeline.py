"""From whole images to detections. Evaluation, prediction and the bundle all go through here."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from contreg_d2.errors import UserError

from .detections import MIN_SCORE, Cap, Category, Detections, merge_tiles, select
from .imaging.frames import FrameSummary, check_frame
from .imaging.images import DEFAULT_MAX_PIXELS, holds_8_bits, read_image, resize, to_uint8
from .outlines import LogitMap

Key = TypeVar("Key")

STRIDE = 32  # the sides of a network's input are multiples of this
_BATCH_SIDE = 512  # inputs larger than both this and `size` go in smaller batches


class Window(NamedTuple):
    """A rectangle of an image, in whole pixels."""

    x0: int
    y0: int
    x1: int
    y1: int

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        """This part of an H×W×… array, as a view."""
        return pixels[self.y0 : self.y1, self.x0 : self.x1]


def tile_grid(height: int, width: int, size: int, overlap: float) -> list[Window]:
    """Evenly spaced tiles that cover the image, and share at least `overlap` of their side."""

    def starts(length: int) -> list[int]:
        last = max(0, length - size)
        steps = math.ceil(last / max(1, size * (1 - overlap)))
        return np.linspace(0, last, steps + 1).round().astype(int).tolist()

    return [
        Window(x, y, min(x + size, width), min(y + size, height))
        for y in starts(height)
        for x in starts(width)
    ]


def equal_tiles(height: int, width: int, largest: int, overlap: int, step: float) -> list[Window]:
    """The fewest tiles of one shape that cover the image, each no larger than it need be.

    Args:
        largest: the longest side that a tile may have, in pixels.
        overlap: the pixels that neighbours share at least. It must be below `largest`.
        step: sides grow to a multiple of this, since the network would pad them to it anyway.
    """

    def spans(length: int) -> list[tuple[int, int]]:
        count = max(1, math.ceil((length - overlap) / (largest - overlap)))
        needed = math.ceil((length + (count - 1) * overlap) / count)
        side = min(length, largest, max(needed, int(math.ceil(needed / step) * step)))
        starts = np.linspace(0, length - side, count).round().astype(int).tolist()
        return [(start, start + side) for start in starts]

    return [Window(x0, y0, x1, y1) for y0, y1 in spans(height) for x0, x1 in spans(width)]


def network_pixels(pixels: np.ndarray, bgr: bool) -> np.ndarray:
    """From H×W×1 grey or H×W×3 RGB to a new 3×H×W array."""
    planes = np.broadcast_to(pixels.transpose(2, 0, 1), (3, *pixels.shape[:2]))
    return (planes[::-1] if bgr else planes).copy()


class View(NamedTuple):
    """A window of an image, resized: 3×h×w uint8 `planes`, and the window's own `height` and `width`."""

    planes: np.ndarray
    height: int
    width: int


class Network(ABC):
    """Anything that finds boxes in a batch of windows."""

    @abstractmethod
    def find(self, views: Sequence[View], cap: Cap) -> list[Detections]:
        """The detections of each view, in the pixels of its window."""


class CandidateNetwork(Network):
    """A network that scores a fixed set of candidate boxes, among which NumPy then selects.

    Args:
        size: inputs are padded to at least this side.
        iou, sigma, vote: how duplicates go, as in `select`.
    """

    def __init__(self, size: int, iou: float | None = None, sigma: float = 0.0, vote: float = 0.0) -> None:
        self._size, self._suppression = size, (iou, sigma, vote)

    @abstractmethod
    def candidates(self, images: np.ndarray, sizes: np.ndarray) -> Sequence[np.ndarray]:
        """B×K×4 corners and B×K×classes scores, from the two arrays of `stack_views`.

        A network with masks adds B×classes×h×w logits, which span the padded input.
        """

    def find(self, views: Sequence[View], cap: Cap) -> list[Detections]:
        results, (images, sizes) = [], stack_views(views, self._size)
        for view, boxes, scores, *logits in zip(views, *self.candidates(images, sizes), strict=True):
            require_numbers(boxes, scores)
            found = in_window(select(boxes, scores, cap, *self._suppression), view)
            results.append(_with_shapes(found, logits[0], view, images.shape[2:]) if logits else found)
        return results


def require_numbers(boxes: np.ndarray, scores: np.ndarray) -> None:
    """Refuse K×4 corners or K×classes scores that are not finite. They would be dropped, and a part pass."""
    for kind, values in (("scores", scores), ("boxes", boxes[np.nonzero(scores > MIN_SCORE)[0]])):
        if not np.isfinite(values).all():
            raise UserError(
                f"the model's {kind} are not numbers: its weights are damaged, or its training diverged"
            )


def _padded_shape(views: Sequence[View], least_side: int) -> tuple[int, ...]:
    """The height and width of the input that holds any of these views."""
    sides = (max(least_side, *(view.planes.shape[axis] for view in views)) for axis in (1, 2))
    return tuple(-(-side // STRIDE) * STRIDE for side in sides)


def stack_views(views: Sequence[View], least_side: int) -> tuple[np.ndarray, np.ndarray]:
    """B×3×H×W uint8, padded with zeros at the right and bottom, and the B×2 sizes before padding."""
    images = np.zeros((len(views), 3, *_padded_shape(views, least_side)), np.uint8)
    sizes = np.array([view.planes.shape[1:] for view in views], np.int64)
    for image, view, (height, width) in zip(images, views, sizes, strict=True):
        image[:, :height, :width] = view.planes
    return images, sizes


def in_window(found: Detections, view: View) -> Detections:
    """Scaled back to the window and clipped to it, without those that lay wholly in the padding."""
    extent = np.array([view.width, view.height] * 2, np.float32)
    scale = extent / np.array(view.planes.shape[:0:-1] * 2, np.float32)
    boxes = (found.boxes * scale).clip(0, extent)
    return replace(found, boxes=boxes)[(boxes[:, 2:] > boxes[:, :2]).all(1)]


def _with_shapes(found: Detections, logits: np.ndarray, view: View, padded: Sequence[int]) -> Detections:
    size = view.height, view.width
    steps = np.divide(logits.shape[1:], padded) * view.planes.shape[1:] / size
    labels, places = np.unique(found.labels, return_inverse=True)
    maps = np.array([LogitMap(logits[label], size, steps) for label in labels], object)
    return replace(found, shapes=maps[places])


class Frame(NamedTuple):
    """An image as H×W×C uint8, with the reason why it cannot be judged, or "" if it can.

    One that could not be decoded has no pixels: its array is empty.
    """

    pixels: np.ndarray
    fault: str


class _Piece(NamedTuple):
    key: Any
    window: Window
    last: bool


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """How a model reads an image, cuts or resizes it, and joins what it finds.

    Attributes:
        categories: the classes, in the order of the model's labels.
        size: the side of the network's input in training, in pixels.
        tiled: whether images are cut into tiles. Otherwise their longer side is resized to `size`.
        overlap: the share of `size` that neighbouring tiles have in common at least.
        scale: a tiled image is resized by this factor.
        window: the longest side of a tile after resizing. With 0, tiles are squares of `size`.
        intensity_range: the values of an image deeper than 8 bits that become 0 and 255.
        max_pixels: a larger image is refused.
        bgr: whether the network takes its channels as blue, green, red.
        batch_size: the most windows that the network gets at once.
        max_detections: the most detections of an image,
        keep_above: except that none with at least this score is dropped.
        mm_per_pixel: the scale of the images, or 0 if it is not known.
    """

    categories: Sequence[Category]
    size: int
    tiled: bool
    overlap: float = 0.2
    scale: float = 1.0
    window: int = 0
    intensity_range: tuple[float, float] | None = None
    max_pixels: int = DEFAULT_MAX_PIXELS
    bgr: bool = False
    batch_size: int = 8
    max_detections: int = 100
    keep_above: float = math.inf
    mm_per_pixel: float = 0.0

    def read(self, path: Path) -> np.ndarray:
        """An image file as H×W×C uint8, unchecked."""
        return read_image(path, self.intensity_range, self.max_pixels)

    def frame(self, raw: np.ndarray, summary: FrameSummary | None, is_file: bool = False) -> Frame:
        """An image, put through the frame check.

        Args:
            raw: as `to_uint8` takes it.
            summary: of the model's training images, if it has one.
            is_file: whether `raw` was just decoded.
        """
        pixels = to_uint8(raw, self.intensity_range)
        if self.intensity_range is None and not holds_8_bits(raw):
            return Frame(pixels, f"wrong depth: {raw.dtype} values, but the model knows only 8-bit images")
        # An 8-bit array may be what `read` made of a deep file.
        if is_file and summary and not summary.shallow and raw.dtype == np.uint8:
            return Frame(pixels, "wrong depth: 8 bits, but every training image had more")
        if not summary and raw.dtype != np.uint8 and self.intensity_range:
            (low, high), middle = self.intensity_range, np.median(raw[::8, ::8])
            if abs(middle - (low + high) / 2) > 2 * (high - low):
                return Frame(pixels, f"wrong depth: values near {middle:g}, far outside {low:g} to {high:g}")
        return Frame(pixels, check_frame(pixels, summary, round(self.size / self.scale) if self.tiled else 0))

    def windows(self, height: int, width: int) -> list[Window]:
        """The parts of such an image that the network sees, row by row, in the image's own pixels."""
        if not self.tiled:
            return [Window(0, 0, width, height)]
        if not self.window:
            return tile_grid(height, width, round(self.size / self.scale), self.overlap)
        largest = int(max(self.window, self.size) / self.scale)
        overlap = min(math.ceil(self.size * self.overlap / self.scale), largest - 1)
        return equal_tiles(height, width, largest, overlap, STRIDE / self.scale)

    def zoom(self, height: int, width: int) -> float:
        """The factor by which each window of such an image is resized for the network."""
        if not self.tiled:
            return self.size / max(height, width)
        return self.scale if self.window else self.size / round(self.size / self.scale)

    def view(self, pixels: np.ndarray, window: Window) -> View:
        """One window of an H×W×C uint8 image, resized for the network."""
        part = window.cut(pixels)
        return View(network_pixels(resize(part, self.zoom(*pixels.shape[:2])), self.bgr), *part.shape[:2])

    def detect(
        self, network: Network, images: Iterable[tuple[Key, np.ndarray]]
    ) -> Iterator[tuple[Key, Detections]]:
        """Each key with the detections of its H×W×C uint8 image, in order.

        Images are taken only as batches need them.
        """
        cap, windows, parts = Cap(self.max_detections, self.keep_above), [], []
        for batch in self._batches(images):
            for (piece, _), found in zip(batch, network.find([view for _, view in batch], cap), strict=True):
                windows.append(piece.window)
                parts.append(found)
                if piece.last:
                    yield piece.key, self._join(windows, parts, cap)
                    windows, parts = [], []

    def _batches(self, images: Iterable[tuple[Key, np.ndarray]]) -> Iterator[list[tuple[_Piece, View]]]:
        """Only inputs of one padded shape share a batch, so that none changes the result of another."""
        budget = self.batch_size * max(self.size, _BATCH_SIDE) ** 2
        for shape, alike in groupby(self._views(images), lambda pair: _padded_shape([pair[1]], self.size)):
            count = min(self.batch_size, max(1, budget // math.prod(shape)))
            while batch := list(islice(alike, count)):
                yield batch

    def _views(self, images: Iterable[tuple[Key, np.ndarray]]) -> Iterator[tuple[_Piece, View]]:
        for key, pixels in images:
            windows = self.windows(*pixels.shape[:2])
            for window in windows:
                yield _Piece(key, window, window is windows[-1]), self.view(pixels, window)

    def _join(self, windows: list[Window], parts: list[Detections], cap: Cap) -> Detections:
        fields = zip(*((part.boxes, part.scores, part.labels) for part in parts), strict=True)
        boxes, scores, labels = map(np.concatenate, fields)
        shapes = [part.shapes for part in parts if part.shapes is not None]
        size = windows[-1].y1, windows[-1].x1
        found = Detections(
            boxes, scores, labels, self.categories, np.concatenate(shapes) if shapes else None, size
        )
        if len(windows) > 1:
            tiles = np.repeat(windows, [len(part) for part in parts], axis=0)
            found = replace(found, boxes=boxes + tiles[:, [0, 1, 0, 1]])
            found = merge_tiles(found, tiles, size[::-1], cap, self.scale)
        boxes, scores = found.boxes.astype(float), found.scores.astype(float)
        return replace(found, boxes=boxes, scores=scores, mm_per_pixel=self.mm_per_pixel)
