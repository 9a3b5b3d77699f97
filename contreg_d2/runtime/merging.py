"""Joins the detections of overlapping tiles into those of the whole image.

Two detections of one class, from different tiles, are one defect if they agree inside the area that both
tiles see. That holds for two whole views, a whole view and a cut one, and two parts of a long defect. It
does not hold for a small defect inside a large one, which plain overlap measures would swallow.
"""

import numpy as np

_AGREEMENT_IOU = 0.5
_EDGE_PIXELS = 3  # a side this near to a seam counts as cut by it
_WEAK_SHARE = (
    0.5  # a part that scores less than this share of the best is absorbed but does not shape the box
)
_POOL_PER_DETECTION = 30


def merge_tiles(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    tiles: np.ndarray,
    extent: tuple[int, int],
    limit: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best `limit` boxes, scores and labels of an image of `extent` (width, height).

    `boxes` and `tiles`, the tile that each was found in, are N×4 corners in the image's pixels.
    """
    pool = np.argsort(-scores, kind="stable")[: limit * _POOL_PER_DETECTION]
    boxes, scores, labels, tiles = boxes[pool], scores[pool], labels[pool], tiles[pool]
    cut = ((np.abs(boxes - tiles) <= _EDGE_PIXELS) & (tiles != (0, 0, *extent))).any(1)
    free = np.ones(len(pool), bool)
    seeds: list[int] = []
    merged = []
    while free.any() and len(seeds) < limit:
        seed = int(free.argmax())
        group = _gather(seed, boxes, scores, tiles, free & (labels == labels[seed]))
        free[group] = False
        strong = [i for i in group if scores[i] >= _WEAK_SHARE * scores[seed]]
        whole = [i for i in strong if not cut[i]]
        parts = boxes[[min(whole)] if whole else strong]
        seeds.append(seed)
        merged.append([*parts[:, :2].min(0), *parts[:, 2:].max(0)])
    return np.array(merged, boxes.dtype).reshape(-1, 4), scores[seeds], labels[seeds]


def _gather(
    seed: int, boxes: np.ndarray, scores: np.ndarray, tiles: np.ndarray, eligible: np.ndarray
) -> list[int]:
    """The views of the seed's defect, at most one from each tile."""
    group = [seed]
    others = np.flatnonzero(eligible & (tiles != tiles[seed]).any(1))
    for member in group:
        # A weak view must not lead on to other defects.
        if scores[member] < _WEAK_SHARE * scores[seed]:
            continue
        shared = _intersect(tiles[others], tiles[member])
        mine, theirs = _intersect(shared, boxes[member]), _intersect(shared, boxes[others])
        common = _area(_intersect(mine, theirs))
        agreement = common / (_area(mine) + _area(theirs) - common).clip(1e-9)
        fit = np.where(agreement > _AGREEMENT_IOU, agreement * scores[others], 0)
        while fit.any():
            best = others[fit.argmax()]
            group.append(int(best))
            elsewhere = (tiles[others] != tiles[best]).any(1)
            others, fit = others[elsewhere], fit[elsewhere]
    return group


def _intersect(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.concatenate([np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])], -1)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)
