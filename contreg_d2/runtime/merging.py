"""Joins the detections of overlapping tiles into those of the whole image.

Two detections of one class, from different tiles, are one defect if they agree inside the area that both
tiles see. That holds for two whole views, a whole view and a cut one, and two parts of a long defect. It
does not hold for a small defect inside a large one, which plain overlap measures would swallow.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from .selection import Cap, box_overlaps

EDGE_PIXELS = 3.0
_AGREEMENT_IOU = 0.5
_WEAK_SHARE = 0.5  # a view below this share of the best one's score is absorbed but does not shape the box
_POOL_PER_DETECTION = 30


def merge_tiles(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    tiles: np.ndarray,
    extent: tuple[int, int],
    limit: int,
    *,
    keep_above: float = np.inf,
    edge: float = EDGE_PIXELS,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The boxes, scores and labels of a whole image, best first, with each defect once.

    Args:
        boxes: N×4 corners, in the image's pixels.
        scores, labels: N of each.
        tiles: N×4 corners of the tile that each was found in.
        extent: the image's width and height.
        limit: the most to return,
        keep_above: except that none with at least this score is dropped.
        edge: a box whose side is within this many pixels of a seam counts as cut by it.
    """
    count = Cap(limit * _POOL_PER_DETECTION, keep_above * _WEAK_SHARE).of(scores)
    pool = np.argsort(-scores, kind="stable")[:count]
    boxes, scores, labels, tiles = boxes[pool], scores[pool], labels[pool], tiles[pool]
    cut = ((np.abs(boxes - tiles) <= edge) & (tiles != (0, 0, *extent))).any(1)
    distinct, tile_of = np.unique(tiles, axis=0, return_inverse=True)
    tile_of = tile_of.ravel()  # a column in NumPy 2.0.0
    partners = _partners(boxes, scores, labels, distinct, tile_of)
    free = np.ones(len(pool), bool)
    seeds: list[int] = []
    merged = []
    for seed in range(len(pool)):
        if len(seeds) >= limit and scores[seed] < keep_above:
            break
        if free[seed]:
            strong = _gather(seed, scores, tile_of, partners, free)
            whole = [index for index in strong if not cut[index]]
            seeds.append(seed)
            merged.append(
                boxes[min(whole)] if whole else [*boxes[strong, :2].min(0), *boxes[strong, 2:].max(0)]
            )
    return np.array(merged, boxes.dtype).reshape(-1, 4), scores[seeds], labels[seeds]


def _gather(
    seed: int, scores: np.ndarray, tile_of: np.ndarray, partners: dict[int, list[int]], free: np.ndarray
) -> list[int]:
    """Take the views of the seed's defect out of `free`, one a tile at most. Returns the strong ones."""
    strong, used = [seed], {tile_of[seed]}
    free[seed] = False
    for member in strong:  # only these: a weak view must not lead on to other defects
        for other in partners.get(member, ()):
            if free[other] and tile_of[other] not in used:
                free[other] = False
                used.add(tile_of[other])
                if scores[other] >= _WEAK_SHARE * scores[seed]:
                    strong.append(other)
    return strong


def _partners(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, tiles: np.ndarray, tile_of: np.ndarray
) -> dict[int, list[int]]:
    """For each detection, those of other tiles that agree with it, by falling agreement × score."""
    members = np.split(np.argsort(tile_of, kind="stable"), np.cumsum(np.bincount(tile_of))[:-1])
    links = []
    for first, second, shared in _seams(tiles.tolist()):
        mine, my_parts = _inside(members[first], boxes, shared)
        theirs, their_parts = _inside(members[second], boxes, shared)
        if len(mine) and len(theirs):
            agreement = box_overlaps(my_parts, their_parts) * (labels[mine, None] == labels[theirs])
            for row, column in zip(*np.nonzero(agreement > _AGREEMENT_IOU), strict=True):
                one, other, fit = int(mine[row]), int(theirs[column]), agreement[row, column]
                links += [(-float(fit * scores[other]), other, one), (-float(fit * scores[one]), one, other)]
    partners = defaultdict(list)
    for _, other, one in sorted(links):
        partners[one].append(other)
    return partners


def _seams(tiles: list[list[float]]) -> Iterator[tuple[int, int, list[float]]]:
    """Each pair of tiles that overlap, with the corners of what both see."""
    side = max((max(x1 - x0, y1 - y0) for x0, y0, x1, y1 in tiles), default=1)
    cells: dict[tuple[float, float], list[int]] = defaultdict(list)
    for index, tile in enumerate(tiles):
        column, row = tile[0] // side, tile[1] // side
        for cell in product((column - 1, column, column + 1), (row - 1, row, row + 1)):
            for other in cells.get(cell, ()):
                shared = [*map(max, tile[:2], tiles[other][:2]), *map(min, tile[2:], tiles[other][2:])]
                if shared[0] < shared[2] and shared[1] < shared[3]:
                    yield other, index, shared
        cells[column, row].append(index)


def _inside(indices: np.ndarray, boxes: np.ndarray, area: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """Those of `indices` whose boxes reach into `area`, and the parts that do."""
    parts = np.minimum(np.maximum(boxes[indices], area[:2] * 2), area[2:] * 2)
    reach = (parts[:, 2] > parts[:, 0]) & (parts[:, 3] > parts[:, 1])
    return indices[reach], parts[reach]
