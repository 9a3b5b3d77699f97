"""A surface model at work: its scores for the cells of an image, and how they join the detector's.

Each source's score for an image becomes evidence: minus the log10 of the chance that a good part scores as
high. Suspicion is the sum of the evidence, or the memory's alone with more weight if that is higher.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from contreg_d2.errors import UserError

from .detections import MIN_SCORE
from .pipeline import Window, equal_tiles, network_pixels

PATCH = 14  # the side of a cell, in the network's pixels
UNKNOWN = "unknown"  # the class of a place that only the surface model finds
DETECTOR = "detector"  # among the names of sources
_FOR_NEW_KINDS = "Memory"  # the other sources know only what they were taught
_LEAST_CELLS = 4  # along a side
_WHOLE, _TILE, _OVERLAP = 1200, 32, 2  # cells: the most of an image in one piece; a tile's side; shared
_TOP_SHARE, _MOST_TOP = 0.01, 10  # of the cells make an image's score; a large image must not dilute a defect
_LEAST_SPREAD = 1e-4
_MOST_REGIONS = 20
_REGION_SHARE = 0.6  # of its peak's heat, from which a cell belongs to a region

Tails = Mapping[str, Sequence[float]]  # by source, the median and the 90th percentile of good parts' scores


def read_tails(content: Any) -> Tails:
    """From the plain values that a file holds."""
    tails = {name: np.array(own, float) for name, own in content.items()}
    if not all(own.shape == (2,) and np.isfinite(own).all() for own in tails.values()):
        raise UserError("the surface model's tails are not pairs of numbers")
    return {name: own.tolist() for name, own in tails.items()}


def on_grid(pixels: np.ndarray, scale: float) -> np.ndarray:
    """An H×W×C uint8 image, resized by about `scale` to a whole number of cells."""
    size = [PATCH * max(_LEAST_CELLS, round(side * scale / PATCH)) for side in pixels.shape[1::-1]]
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    return np.atleast_3d(np.asarray(image.resize((size[0], size[1]), Image.Resampling.BILINEAR)))


def tiles_of(rows: int, columns: int) -> list[Window]:
    """The parts of a grid that the network sees at once, in cells. Its cost grows faster than their area."""
    whole = rows * columns <= _WHOLE
    return [Window(0, 0, columns, rows)] if whole else equal_tiles(rows, columns, _TILE, _OVERLAP, 1)


def window_of(tile: Window) -> Window:
    """From cells to the pixels of `on_grid`."""
    return Window(*(PATCH * edge for edge in tile))


def cells_in(boxes: np.ndarray, image_size: tuple[int, int], grid: tuple[int, int]) -> np.ndarray:
    """For each cell of the `grid` over an image, the largest share of it that one of N×4 `boxes` covers."""
    shares = np.zeros(grid, np.float32)
    for corners in boxes.reshape(-1, 2, 2)[:, :, ::-1] * np.divide(grid, image_size):
        (top, left), (bottom, right) = np.floor(corners[0]).astype(int), np.ceil(corners[1]).astype(int)
        spans = (np.arange(top, min(bottom, grid[0]) + 1), np.arange(left, min(right, grid[1]) + 1))
        down, across = (np.diff(edges.clip(*corners[:, axis])) for axis, edges in enumerate(spans))
        part = shares[top:bottom, left:right]
        np.maximum(part, np.outer(down, across), out=part)
    return shares


@dataclass(frozen=True, eq=False)
class SurfaceMap:
    """What a surface model saw in one image.

    Attributes:
        scores: rows×columns by component. A cell that does not count has minus infinity.
        image_size: the height and width of the image, which the cells divide evenly.
    """

    scores: Mapping[str, np.ndarray]
    image_size: tuple[int, int]
    tails: Tails

    @property
    def grid(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        rows, columns = next(iter(self.scores.values())).shape
        return rows, columns

    @property
    def alone(self) -> bool:
        """Whether the model has no detector."""
        return DETECTOR not in self.tails

    def without(self, cells: np.ndarray) -> "SurfaceMap":
        """The map in which the cells that rows×columns flags mark do not count."""
        return replace(self, scores={n: np.where(cells, -np.inf, own) for n, own in self.scores.items()})

    def without_boxes(self, boxes: np.ndarray) -> "SurfaceMap":
        """Without the cells that N×4 `boxes` touch, and their neighbours, which see into them."""
        cell = np.divide(self.image_size, self.grid)[::-1]
        grown = (boxes + np.append(-cell, cell)).clip(0)
        return self.without(cells_in(grown, self.image_size, self.grid) > 0)

    def corners(self) -> np.ndarray:
        """(rows + 1)×(columns + 1)×2: the corners of the cells as (x, y), just inside the image."""
        edges = (
            np.linspace(0, side - 1e-3, n + 1) for side, n in zip(self.image_size, self.grid, strict=True)
        )
        return np.stack(np.meshgrid(*edges, indexing="ij")[::-1], 2)

    def levels(self, top_score: float) -> dict[str, float]:
        """Each source's score for the whole image. `top_score` is the detector's."""
        score = min(max(top_score, MIN_SCORE), 1 - MIN_SCORE)
        levels = {DETECTOR: math.log(score / (1 - score))}
        for name, own in self.scores.items():
            counted = own[own > -np.inf]
            count = min(max(1, round(_TOP_SHARE * counted.size)), _MOST_TOP)
            levels[name] = float(np.partition(counted, -count)[-count:].mean()) if counted.size else -np.inf
        return levels

    def suspicion(self, top_score: float) -> float:
        """How unlike a good part the image is, from 0 up. `top_score` is the detector's."""
        return float(self._joined(self.levels(top_score)))

    def detector_evidence(self, top_score: float) -> float:
        """The detector's share of the `suspicion`."""
        return float(self._joined({DETECTOR: self.levels(top_score)[DETECTOR]}))

    def heat(self) -> np.ndarray:
        """For each cell, the suspicion of an image that scored as it does and had no detection."""
        return self._joined(self.scores)

    def _joined(self, levels: Mapping[str, Any]) -> Any:
        evidence = {
            name: _evidence(own, *self.tails[name]) for name, own in levels.items() if name in self.tails
        }
        alone = evidence.get(_FOR_NEW_KINDS, 0) * (1 + len(self.tails)) / 2
        return np.maximum(sum(evidence.values()), alone)

    def regions(self, heat: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
        """The N×4 boxes and N peaks of the places whose `heat` reaches `least`, the hottest first."""
        free, boxes = np.pad(heat, 1, constant_values=-1), []
        peaks: list[float] = []
        while len(peaks) < _MOST_REGIONS and 0 < (peak := float(free.max())) >= least:
            cells = [divmod(int(free.argmax()), free.shape[1])]
            free[cells[0]] = -1
            for row, column in cells:
                for near in product((row - 1, row, row + 1), (column - 1, column, column + 1)):
                    if free[near] >= _REGION_SHARE * peak:
                        free[near] = -1
                        cells.append((near[0], near[1]))
            (top, left), (bottom, right) = np.min(cells, 0), np.max(cells, 0)
            free[top - 1 : bottom + 2, left - 1 : right + 2] = -1  # its rim is no place of its own
            boxes.append([left - 1, top - 1, right, bottom])
            peaks.append(peak)
        cell = np.divide(self.image_size, self.grid)[::-1]
        return np.reshape(boxes, (-1, 4)) * np.tile(cell, 2), np.array(peaks)


def _evidence(level: Any, median: float, ninetieth: float) -> Any:
    """By a logistic curve through the two percentiles, whose tail reaches past the few good parts at hand."""
    return np.logaddexp(
        0, math.log(9) * (level - median) / max(ninetieth - median, _LEAST_SPREAD)
    ) / math.log(10)


@dataclass(frozen=True, eq=False)
class Surface:
    """A surface model, ready for images.

    Attributes:
        network: from a 3×H×W uint8 tile to components×cells scores.
        components: their names, in that order.
        scale: by which an image is resized.
        tails: they lack the detector's if the model has none, and are empty until they are measured.
    """

    network: Callable[[np.ndarray], np.ndarray]
    components: Sequence[str]
    scale: float
    tails: Tails = field(default_factory=dict)

    @property
    def alone(self) -> bool:
        """Whether the model has no detector."""
        return DETECTOR not in self.tails

    def look(self, pixels: np.ndarray) -> SurfaceMap:
        """Score an H×W×C uint8 image."""
        resized = on_grid(pixels, self.scale)
        rows, columns = resized.shape[0] // PATCH, resized.shape[1] // PATCH
        scores = np.empty((len(self.components), rows, columns), np.float32)
        for x0, y0, x1, y1 in tiles_of(rows, columns):
            own = self.network(network_pixels(window_of(Window(x0, y0, x1, y1)).cut(resized), False))
            top, left = (
                _OVERLAP // 2 * bool(start) for start in (y0, x0)
            )  # an earlier tile saw more of these
            scores[:, y0 + top : y1, x0 + left : x1] = own.reshape(-1, y1 - y0, x1 - x0)[:, top:, left:]
        if not np.isfinite(scores).all():
            raise UserError("the surface model's scores are not numbers: its weights are damaged")
        height, width = pixels.shape[:2]
        return SurfaceMap(dict(zip(self.components, scores, strict=True)), (height, width), self.tails)
