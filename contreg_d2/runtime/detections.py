"""What was found in an image: selected from the candidates of each window, and joined across tiles."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, zip_longest
from typing import Any

import numpy as np

from contreg_d2.errors import UserError

from .outlines import Joined, Mask
from .sizes import measure

MIN_SCORE = 0.001
_MAX_BEFORE_NMS = 3000
_BLOCK = 128  # boxes compared at once: few enough that a block's overlaps stay in the cache
_EDGE_PIXELS = 3.0  # a box that ends this close to a seam counts as cut by it
_AGREEMENT_IOU = 0.5
_WEAK_SHARE = 0.5  # a view below this share of the best one's score is absorbed but does not shape the box
_POOL_PER_DETECTION = 30
_LEAST_FOLLOWED = 0.01  # a weaker view is not worth making its mask, to follow it into the next tile


@dataclass(frozen=True)
class Category:
    """A class under the user's own id and name. Its index in `Dataset.categories` is the model's label."""

    id: int
    name: str


def with_category(categories: Sequence[Category], name: str) -> list[Category]:
    """`categories`, followed by one of this name and the next id, unless they have it."""
    new = Category(max((category.id for category in categories), default=0) + 1, name)
    return [*categories, *[new] * all(category.name != name for category in categories)]


@dataclass(frozen=True, eq=False)
class Detections:
    """The boxes that a model found in one image or window, in order of falling score.

    Attributes:
        boxes: N×4 corners (x0, y0, x1, y1), in its pixels.
        scores: N, from 0 to 1.
        labels: N indices into `categories`.
        categories: the model's classes.
        shapes: N objects that `masks` are cut from, each a `Shape`. None if the model gives no masks.
        image_size: the image's height and width.
        mm_per_pixel: its scale, or 0 if that is not known.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    categories: Sequence[Category] = ()
    shapes: np.ndarray | None = None
    image_size: tuple[int, int] = (0, 0)
    mm_per_pixel: float = 0.0

    @classmethod
    def none(cls, categories: Sequence[Category]) -> "Detections":
        """No detections."""
        return cls(np.empty((0, 4)), np.empty(0), np.empty(0, int), categories)

    def __getitem__(self, index: np.ndarray | slice) -> "Detections":
        """Those that a slice, a mask or an array of positions picks."""
        if isinstance(index, int):
            raise TypeError("detections are picked by a slice, a mask or an array; for one, use `boxes[i]`")
        shapes = None if self.shapes is None else self.shapes[index]
        return replace(
            self, boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index], shapes=shapes
        )

    def __add__(self, later: "Detections") -> "Detections":
        """These and then `later`, which are of the same image, and whose classes begin with the same."""
        names = ("boxes", "scores", "labels", *["shapes"] * (self.shapes is not None))
        if not len(later):
            return self
        joined: dict[str, Any] = {n: np.concatenate([getattr(self, n), getattr(later, n)]) for n in names}
        return replace(later, **joined)

    def among(self, categories: Sequence[Category]) -> "Detections":
        """Those of `categories`, with which their own classes begin."""
        return replace(self[self.labels < len(categories)], categories=categories)

    def regions(self, name: str, boxes: np.ndarray, scores: np.ndarray) -> "Detections":
        """N boxes without masks in the same image, of the class `name`, which is added if it is new."""
        categories = with_category(self.categories, name)
        labels = np.full(len(boxes), [category.name for category in categories].index(name))
        shapes = None if self.shapes is None else np.full(len(boxes), Mask.union([]), object)
        return replace(self, boxes=boxes, scores=scores, labels=labels, categories=categories, shapes=shapes)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.categories[label].name for label in self.labels]

    @cached_property
    def masks(self) -> list[Mask] | None:
        """The pixels of each detection, if the model gives any. A weak one often has none."""
        if self.shapes is None:
            return None
        return [shape.within(box) for shape, box in zip(self.shapes, self.boxes.tolist(), strict=True)]

    def mask(self, index: int) -> Mask | None:
        """One of `masks`, without making the others."""
        return None if self.shapes is None else self.shapes[index].within(self.boxes[index].tolist())

    @property
    def length_mm(self) -> np.ndarray:
        """The length of each, along its curve. Like the other sizes it needs `mm_per_pixel`."""
        return self._sizes[:, 0] * self._scale

    @property
    def width_mm(self) -> np.ndarray:
        """The mean width of each."""
        return self._sizes[:, 1] * self._scale

    @property
    def area_mm2(self) -> np.ndarray:
        """The area of each."""
        return self._sizes[:, 2] * self._scale**2

    @property
    def measured_on(self) -> list[str]:
        """For each, "mask", or "box" if it has no mask that spans half of its box."""
        return ["mask" if span else "box" for span in self._sizes[:, 3]]

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.reshape(
            [measure(*pair) for pair in zip_longest(self.boxes.tolist(), self.masks or ())], (-1, 4)
        )

    @property
    def _scale(self) -> float:
        if not self.mm_per_pixel:
            raise UserError("sizes need a scale: `contreg calibrate` sets INPUT.MM_PER_PIXEL")
        return self.mm_per_pixel

    def size_entries(self) -> list[dict[str, Any]]:
        """The sizes of each as JSON's entries, which are none without a scale."""
        if not self.mm_per_pixel:
            return [{} for _ in self.scores]
        sizes = np.column_stack([self.length_mm, self.width_mm, self.area_mm2]).tolist()
        return [
            {"length_mm": length, "width_mm": width, "area_mm2": area, "measured_on": source}
            for (length, width, area), source in zip(sizes, self.measured_on, strict=True)
        ]

    def above(self, threshold: float) -> "Detections":
        """Those that score at least `threshold`."""
        return self[self.scores >= threshold]

    def to_coco(self, image_id: int | str) -> list[dict[str, Any]]:
        """COCO's results for the image `image_id`, with boxes as (x, y, width, height) and any masks."""
        boxes = np.hstack([self.boxes[:, :2], self.boxes[:, 2:] - self.boxes[:, :2]])
        results = [
            {"image_id": image_id, "category_id": self.categories[label].id, "bbox": box, "score": score}
            for box, score, label in zip(boxes.tolist(), self.scores.tolist(), self.labels, strict=True)
        ]
        for result, mask in zip(results, self.masks or (), strict=False):
            result["segmentation"] = mask.to_rle(*self.image_size)
        return results


@dataclass(frozen=True)
class Cap:
    """How many detections to keep: the best `count`, and beyond them all that score `keep_above` or more."""

    count: int
    keep_above: float = np.inf

    def of(self, scores: np.ndarray) -> int:
        """The number to keep, of detections with these scores."""
        return max(self.count, int(np.count_nonzero(scores >= self.keep_above)))


def select(
    boxes: np.ndarray, scores: np.ndarray, cap: Cap, iou: float | None, sigma: float = 0.0, vote: float = 0.0
) -> Detections:
    """The best (box, class) pairs of one window.

    Args:
        boxes: K×4 corners.
        scores: K×classes, from 0 to 1.
        cap: how many to keep.
        iou: a box goes if it overlaps a better one of its class by more. None keeps duplicates.
        sigma: above 0, the boxes that stay are scored down for their overlaps. See `suppress`.
        vote: above 0, each of them moves to the mean, by score, of the pairs that overlap it by more.
    """
    classes, flat = scores.shape[1], scores.ravel()
    pairs = np.flatnonzero(flat > MIN_SCORE)
    count = max(cap.of(flat[pairs]), 0 if iou is None else _MAX_BEFORE_NMS)
    if len(pairs) > count:
        pairs = np.sort(pairs[np.argpartition(-flat[pairs], count)[:count]])
    pairs = pairs[np.argsort(-flat[pairs], kind="stable")]
    found = Detections(boxes[pairs // classes], flat[pairs], pairs % classes)
    if iou is None:
        return found
    strong = int(np.count_nonzero(found.scores >= cap.keep_above))
    kept, decay = suppress(found.boxes, found.labels, iou, sigma, cap.count, strong)
    boxes = _voted(found, kept, vote) if vote else found.boxes[kept]
    found = Detections(boxes, found.scores[kept] * decay, found.labels[kept])
    order = np.argsort(-found.scores, kind="stable")
    return found[order[found.scores[order] > MIN_SCORE]]


def suppress(
    boxes: np.ndarray,
    labels: np.ndarray,
    iou: float,
    sigma: float = 0.0,
    limit: float = np.inf,
    sure: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Non-maximum suppression within each class: the positions of the boxes that stay, and a factor for each.

    With a `sigma`, the factor is that of Matrix NMS (Wang et al., SOLOv2) among those that stay: the least
    exp((c² − o²) / sigma) over the better boxes, where o is the IoU with such a box and c is that box's own
    highest IoU with a better one. Otherwise it is 1.

    Args:
        boxes: N×4 corners, best first.
        labels: N classes.
        limit: stop once this many stay,
        sure: but not before this many of the boxes were looked at.
    """
    kept, crowding, decay = np.empty(0, int), np.empty(0, boxes.dtype), np.empty(0, boxes.dtype)
    for start in range(0, len(boxes), _BLOCK):
        if len(kept) >= limit and start >= sure:
            break
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        block = block[~(_class_overlaps(boxes, labels, kept, block) > iou).any(0)]
        clashes = np.triu(_class_overlaps(boxes, labels, block, block) > iou, 1)
        stays = np.ones(len(block), bool)
        for index in np.flatnonzero(clashes.any(1)):
            if stays[index]:
                stays[clashes[index]] = False
        block = block[stays]
        block = block[(len(kept) + np.arange(len(block)) < limit) | (block < sure)]
        kept = np.concatenate([kept, block])
        if sigma and len(block):
            squares = (_class_overlaps(boxes, labels, kept, block) * (kept[:, None] < block)) ** 2
            crowding = np.concatenate([crowding, squares.max(0)])
            decay = np.concatenate([decay, np.exp((crowding[:, None] - squares).min(0) / sigma)])
    return kept, decay if sigma else np.ones(len(kept), boxes.dtype)


def box_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The N×M IoUs of N×4 and M×4 corners. Empty boxes overlap nothing."""
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = first.T[:, :, None], np.ascontiguousarray(second.T)
    shared = np.maximum(np.minimum(ax1, bx1) - np.maximum(ax0, bx0), 0)
    shared *= np.maximum(np.minimum(ay1, by1) - np.maximum(ay0, by0), 0)
    return shared / np.maximum((ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - shared, 1e-9)


def _voted(found: Detections, kept: np.ndarray, iou: float) -> np.ndarray:
    """Box voting (Gidaris and Komodakis, 2015) for the boxes at the positions `kept`."""
    boxes, voters = found.boxes[kept], np.arange(len(found.boxes))
    for start in range(0, len(kept), _BLOCK):
        block = slice(start, start + _BLOCK)
        weights = (_class_overlaps(found.boxes, found.labels, kept[block], voters) > iou) * found.scores
        totals = weights.sum(1, keepdims=True)
        np.divide(weights @ found.boxes, totals, out=boxes[block], where=totals > 0)
    return boxes


def _class_overlaps(
    boxes: np.ndarray, labels: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    return box_overlaps(boxes[rows], boxes[columns]) * (labels[rows, None] == labels[columns])


def merge_tiles(
    found: Detections, tiles: np.ndarray, extent: tuple[int, int], cap: Cap, scale: float = 1.0
) -> Detections:
    """The detections of a whole image, with each defect once.

    Two of one class, from different tiles, are one defect if they agree inside the area that both tiles see.
    That holds for two whole views, a whole view and a cut one, and two parts of a long defect. It does not
    hold for a small defect inside a large one, which plain overlap measures would swallow. The boxes of a
    slanted scratch that a seam cuts do not agree, so its masks decide.

    Args:
        found: those of all tiles, in any order, with boxes in the image's pixels and shapes in their tiles'.
        tiles: N×4 corners of the tile that each was found in.
        extent: the image's width and height.
        cap: how many to return.
        scale: by which the tiles were resized for the network.
    """
    count = Cap(cap.count * _POOL_PER_DETECTION, cap.keep_above * _WEAK_SHARE).of(found.scores)
    pool = np.argsort(-found.scores, kind="stable")[:count]
    boxes, scores, labels, tiles = found.boxes[pool], found.scores[pool], found.labels[pool], tiles[pool]
    cut = ((np.abs(boxes - tiles) <= _EDGE_PIXELS / scale) & (tiles != (0, 0, *extent))).any(1)
    distinct, tile_of = np.unique(tiles, axis=0, return_inverse=True)
    tile_of = tile_of.ravel()  # a column in NumPy 2.0.0

    def shape_of(views: list[int]) -> Joined:
        assert found.shapes is not None
        return Joined([(found.shapes[pool[view]], *tiles[view, :2].tolist()) for view in views])

    def masks_agree(one: int, other: int, parts: tuple[np.ndarray, np.ndarray]) -> float:
        if not (cut[one] or cut[other]) or min(scores[one], scores[other]) < _LEAST_FOLLOWED:
            return 0.0
        first, second = shape_of([one]).within(parts[0]), shape_of([other]).within(parts[1])
        shared = (first & second).area if first and second else 0
        return shared and shared / min(own.area for own, view in ((first, one), (second, other)) if cut[view])

    partners = _partners(
        boxes, scores, labels, distinct, tile_of, None if found.shapes is None else masks_agree
    )
    free, parted = np.ones(len(pool), bool), cut & (found.shapes is not None)
    seeds: list[int] = []
    merged, views = [], []
    for seed in range(len(pool)):
        if len(seeds) >= cap.count and scores[seed] < cap.keep_above:
            break
        if free[seed]:
            strong = _gather(seed, scores, tile_of, partners, free, parted)
            around = np.append(boxes[strong, :2].min(0), boxes[strong, 2:].max(0))
            # A box that stops short of a seam is still a part, if another tile sees the defect go on.
            sees_all = ((around - tiles[strong]) * (1, 1, -1, -1) >= -_EDGE_PIXELS / scale).all(1)
            whole = [index for index, sees in zip(strong, sees_all, strict=True) if sees and not cut[index]]
            seeds.append(seed)
            views.append([min(whole)] if whole else strong)
            merged.append(boxes[min(whole)] if whole else around)
    shapes = None if found.shapes is None else np.array([*map(shape_of, views)], object)
    return replace(found[pool[seeds]], boxes=np.array(merged, boxes.dtype).reshape(-1, 4), shapes=shapes)


def _gather(
    seed: int,
    scores: np.ndarray,
    tile_of: np.ndarray,
    partners: dict[int, list[int]],
    free: np.ndarray,
    parted: np.ndarray,
) -> list[int]:
    """Take the views of the seed's defect out of `free`, and return the strong ones.

    It takes one from a tile, and any that are `parted`: a curved scratch may leave a tile and come back.
    """
    strong, used = [seed], {tile_of[seed]}
    free[seed] = False
    for member in strong:  # only these: a weak view must not lead on to other defects
        for other in partners.get(member, ()):
            if free[other] and (parted[other] or tile_of[other] not in used):
                free[other] = False
                used.add(tile_of[other])
                if scores[other] >= _WEAK_SHARE * scores[seed]:
                    strong.append(other)
    return strong


def _partners(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    tiles: np.ndarray,
    tile_of: np.ndarray,
    masks_agree: Callable[[int, int, tuple[np.ndarray, np.ndarray]], float] | None,
) -> dict[int, list[int]]:
    """For each detection, those of other tiles that agree with it, by falling agreement × score.

    `masks_agree` gives the share of a cut view's mask that the other has too, in these parts of their boxes.
    """
    members = np.split(np.argsort(tile_of, kind="stable"), np.cumsum(np.bincount(tile_of))[:-1])
    links = []
    for first, second, shared in _seams(tiles.tolist()):
        mine, my_parts = _inside(members[first], boxes, shared)
        theirs, their_parts = _inside(members[second], boxes, shared)
        if len(mine) and len(theirs):
            agreement = box_overlaps(my_parts, their_parts) * (labels[mine, None] == labels[theirs])
            if masks_agree:
                for row, column in np.argwhere((agreement > 0) & (agreement <= _AGREEMENT_IOU)):
                    parts = my_parts[row], their_parts[column]
                    agreement[row, column] = masks_agree(mine[row], theirs[column], parts)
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
