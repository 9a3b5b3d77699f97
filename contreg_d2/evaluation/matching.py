"""Which detection found which box, by COCO's rules. Every score, table and picture rests on this.

The boxes of all images are matched at once, without comparing all with all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy.spatial import KDTree

from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runtime.detections import Category, Detections
from contreg_d2.runtime.limits import Limits
from contreg_d2.runtime.outlines import Mask

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_LEVELS = np.linspace(0, 1, 101)
UNMATCHED = -1
ANY_AREA = (0.0, np.inf)


@dataclass(frozen=True)
class Boxes:
    """N boxes, over any number of images.

    Attributes:
        images: N indices of images.
        classes: N indices of classes.
        xywh: N×4 left, top, width and height, in pixels.
    """

    images: np.ndarray
    classes: np.ndarray
    xywh: np.ndarray

    @classmethod
    def stack(cls, corners: Sequence[np.ndarray], classes: Sequence[np.ndarray]) -> "Boxes":
        """From each image's M×4 corners (x0, y0, x1, y1) and M class indices."""
        joined = np.concatenate([np.empty((0, 4)), *corners])
        return cls(
            np.repeat(np.arange(len(corners)), [len(own) for own in corners]),
            np.concatenate([np.empty(0, int), *classes]),
            np.hstack([joined[:, :2], joined[:, 2:] - joined[:, :2]]),
        )

    def __getitem__(self, chosen: np.ndarray) -> "Boxes":
        return Boxes(self.images[chosen], self.classes[chosen], self.xywh[chosen])

    @property
    def areas(self) -> np.ndarray:
        """N areas, in square pixels."""
        return self.xywh[:, 2] * self.xywh[:, 3]

    @property
    def centres(self) -> np.ndarray:
        """N×2 centres (x, y)."""
        return self.xywh[:, :2] + self.xywh[:, 2:] / 2

    @property
    def corners(self) -> np.ndarray:
        """N×4 corners (x0, y0, x1, y1)."""
        return np.hstack([self.xywh[:, :2], self.xywh[:, :2] + self.xywh[:, 2:]])


def centred_in(inner: Boxes, outer: Boxes, zoom: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """Indices into `inner` and `outer` of the pairs whose inner centre lies in the outer box.

    A box with half of its area inside another has its centre there, so no pair of IoU 0.5 is left out.
    The outer boxes count as `zoom` times as wide and high.
    """
    halves, centres = zoom * outer.xywh[:, 2:].clip(0) / 2 + 1e-3, inner.centres
    # A tree searches squares. Boxes of one shape are squeezed to squares, or a scratch would reach too far.
    shapes = 16 ** np.round(np.log2(halves[:, 0] / halves[:, 1]) / 4)
    pairs = [np.empty((2, 0), int)]
    for shape in np.unique(shapes) if len(centres) else ():
        own = np.flatnonzero(shapes == shape)
        reach = (halves[own] / [shape, 1]).max(1)
        # Images lie along a third axis, too far apart for any box to reach from one to the next.
        spacing = 2 * reach.max()
        tree = KDTree(np.column_stack([centres / [shape, 1], inner.images * spacing]), balanced_tree=False)
        probes = np.column_stack([outer.centres[own] / [shape, 1], outer.images[own] * spacing])
        near = tree.query_ball_point(probes, reach, p=np.inf)
        pairs.append(np.array([np.fromiter(chain.from_iterable(near), int), own.repeat([*map(len, near)])]))
    points, boxes = np.hstack(pairs)
    inside = (abs(centres[points] - outer.centres[boxes]) <= halves[boxes]).all(1)
    return points[inside], boxes[inside]


def nearby(first: Boxes, second: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """Indices into `first` and `second` of the pairs that overlap, and of some others, some of them twice.

    Only boxes that cross, far from each other's centres, are left out.
    """
    (a, b), (d, c) = centred_in(first, second, zoom=2), centred_in(second, first, zoom=2)
    return np.append(a, c), np.append(b, d)


def intersections(first: Boxes, second: Boxes) -> np.ndarray:
    """The area that each of N boxes shares with its partner among N others."""
    mine, theirs = first.corners, second.corners
    return (np.minimum(mine[:, 2:], theirs[:, 2:]) - np.maximum(mine[:, :2], theirs[:, :2])).clip(0).prod(1)


def paired_iou(found: Boxes, truth: Boxes, crowd: np.ndarray | bool = False) -> np.ndarray:
    """The IoU of N pairs. With a crowd region it is, as in COCO, the share of the found box inside it."""
    shared = intersections(found, truth)
    whole = np.where(crowd, found.areas, found.areas + truth.areas - shared)
    return np.divide(shared, whole, out=np.zeros(len(shared)), where=shared > 0)


def _mask_pairs(
    found: Boxes, found_masks: Sequence[Mask], truth: Boxes, true_masks: Sequence[Mask], crowd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Indices into `found` and `truth` of the pairs of a class whose masks may match, and their IoUs."""
    corners = np.array([mask.box for mask in found_masks], int).reshape(-1, 4)
    areas, pairs = np.array([mask.area for mask in found_masks], int), []
    for index, mask in enumerate(true_masks):
        near = np.arange(*found.images.searchsorted(truth.images[index] + np.arange(2)))
        box, area = mask.box, mask.area
        near = near[(corners[near, :2] < box[2:]).all(1) & (corners[near, 2:] > box[:2]).all(1)]
        for other in near[found.classes[near] == truth.classes[index]]:
            if shared := (mask & found_masks[other]).area:
                pairs.append((other, index, shared / (areas[other] + (0 if crowd[index] else area - shared))))
    detections, boxes, ious = np.reshape(pairs, (-1, 3)).T
    return detections.astype(int), boxes.astype(int), ious


class Matcher:
    """Matches detections to true boxes, as pycocotools does. Its methods keep the order of `found`.

    Args:
        truth: the T true boxes.
        crowd: T flags for COCO's `iscrowd`: a region that is neither a target nor a false alarm.
        found: the N detections.
        scores: their N confidences.
        image_ranks: for each image, its turn among equal scores. By default, its index.
        areas: the T areas that sort the true boxes by size, as COCO's `area` does. By default, their own.
        masks: those of the T true boxes and of the N detections, to match in place of the boxes.
    """

    def __init__(
        self,
        truth: Boxes,
        crowd: np.ndarray,
        found: Boxes,
        scores: np.ndarray,
        image_ranks: np.ndarray | None = None,
        areas: np.ndarray | None = None,
        masks: tuple[Sequence[Mask], Sequence[Mask]] | None = None,
    ) -> None:
        self._areas = truth.areas if areas is None else areas
        self.truth, self.crowd, self.found, self.scores = truth, crowd, found, scores
        turns = found.images if image_ranks is None else image_ranks[found.images]
        self.ranking = np.lexsort((turns, -scores))
        if masks:
            detections, boxes, ious = _mask_pairs(found, masks[1], truth, masks[0], crowd)
        else:
            detections, boxes = centred_in(found, truth)
            ious = paired_iou(found[detections], truth[boxes], crowd[boxes])
        close = ious >= IOU_THRESHOLDS[0]
        detections, boxes, ious = detections[close], boxes[close], ious[close]
        # The surest detection chooses first, and takes the closest box.
        self._turns = np.argsort(self.ranking)
        order = np.lexsort((-boxes, -ious, self._turns[detections]))
        self._detections, self._boxes, self._ious = detections[order], boxes[order], ious[order]
        self._same_class = found.classes[self._detections] == truth.classes[self._boxes]

    @classmethod
    def of(
        cls,
        records: Sequence[ImageRecord],
        found: Sequence[Detections],
        true_masks: Sequence[Sequence[Mask]] | None = None,
    ) -> "Matcher":
        """From labelled images and the detections in each, which must number their classes alike.

        With the `true_masks` of each image, masks are matched, and a label without an outline is a crowd.
        """
        crowds, masks = [record.crowd for record in records], None
        if true_masks is not None:
            crowds = [record.crowd | ~outlined(record) for record in records]
            masks = [*chain(*true_masks)], [mask for own in found for mask in own.masks or ()]
        # pycocotools ranks equal scores by their images' ids.
        by_id = sorted(range(len(records)), key=lambda i: (isinstance(records[i].id, str), records[i].id))
        return cls(
            Boxes.stack([record.boxes for record in records], [record.classes for record in records]),
            np.concatenate([np.empty(0, bool), *crowds]),
            Boxes.stack([own.boxes for own in found], [own.labels for own in found]),
            np.concatenate([np.empty(0), *(own.scores for own in found)]),
            np.argsort(by_id),
            np.concatenate([np.empty(0), *(record.areas for record in records)]),
            masks,
        )

    def match(self, iou: float = 0.5, confidence: float = 0.0) -> np.ndarray:
        """For each detection, the index of the box of its class that it found, or UNMATCHED.

        `iou` is 0.5 or more. Detections that score below `confidence` find nothing.
        """
        sure = self.scores[self._detections] >= confidence
        return self._assign(self._same_class & sure & (self._ious >= iou), self.crowd)

    def confusion(self, class_count: int, confidence: float) -> np.ndarray:
        """Counts by true class (rows) and predicted class at IoU 0.5. The last of each is background.

        Only detections and boxes that found no partner of their own class pair up across classes.
        """
        sure = self.scores >= confidence
        allowed = sure[self._detections] & ~self.crowd[self._boxes]
        matches = self._assign(allowed, self.crowd, self.match(confidence=confidence))
        counts = np.zeros((class_count + 1, class_count + 1), int)
        hits = self.hits(matches)
        np.add.at(counts, (self.truth.classes[matches[hits]], self.found.classes[hits]), 1)
        np.add.at(counts, (class_count, self.found.classes[sure & (matches == UNMATCHED)]), 1)
        np.add.at(counts, (self.truth.classes[self.missed(matches)], class_count), 1)
        return counts

    def hits(self, matches: np.ndarray) -> np.ndarray:
        """Whether each detection found a real box. One on a crowd is neither a hit nor a false alarm."""
        return np.isin(matches, np.flatnonzero(~self.crowd))

    def missed(self, matches: np.ndarray) -> np.ndarray:
        """Whether each true box is a real one that no detection found."""
        return ~self.crowd & ~np.isin(np.arange(len(self.crowd)), matches)

    def ranked(
        self, iou: float, areas: tuple[float, float] = ANY_AREA
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each class that has boxes, its detections' images and whether each is a hit, surest first.

        Boxes outside the range `areas`, in square pixels, count neither for nor against.
        """
        targets = self._targets(areas)
        if not targets.any():
            return {}
        matches = self._assign(self._same_class & (self._ious >= iou), ~targets)
        hits = np.isin(matches, np.flatnonzero(targets))
        false_alarms = (matches == UNMATCHED) & _within(self.found.areas, areas)
        counted = self.ranking[(hits | false_alarms)[self.ranking]]
        classes, outcomes = self.found.classes[counted], {}
        for label in np.unique(self.truth.classes[targets]):
            own = counted[classes == label]
            outcomes[int(label)] = self.found.images[own], hits[own]
        return outcomes

    def images_of_boxes(self, label: int) -> np.ndarray:
        """The image of each real box of a class."""
        return self.truth.images[(self.truth.classes == label) & ~self.crowd]

    def precision_curves(
        self, iou: float = 0.5, areas: tuple[float, float] = ANY_AREA
    ) -> dict[int, np.ndarray]:
        """For each class that has boxes, COCO's interpolated precision, from 0 to 1, at RECALL_LEVELS."""
        boxes, curves = np.bincount(self.truth.classes[self._targets(areas)]), {}
        for label, (_, hits) in self.ranked(iou, areas).items():
            found = hits.cumsum()
            precision = np.append(found / np.arange(1, len(hits) + 1), 0)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            curves[label] = envelope[np.searchsorted(found / boxes[label], RECALL_LEVELS)]
        return curves

    def _targets(self, areas: tuple[float, float]) -> np.ndarray:
        return ~self.crowd & _within(self._areas, areas)

    def _assign(
        self, allowed: np.ndarray, ignored: np.ndarray, earlier: np.ndarray | None = None
    ) -> np.ndarray:
        """Add the `allowed` pairs to the `earlier` matches. A box that is `ignored` is a last resort."""
        matches = np.full(len(self.scores), UNMATCHED) if earlier is None else earlier
        detections, boxes = self._detections[allowed], self._boxes[allowed]
        order = np.lexsort((ignored[boxes], self._turns[detections]))
        pairs = zip(*(part[order].tolist() for part in (detections, boxes, self.crowd[boxes])), strict=True)
        taken = set(matches[matches != UNMATCHED].tolist())
        for detection, box, is_crowd in pairs:
            if (is_crowd or box not in taken) and matches[detection] == UNMATCHED:
                matches[detection] = box
                taken.add(box)
        return matches


def outlined(record: ImageRecord) -> np.ndarray:
    """Whether each label of an image has an outline."""
    return np.array([len(own) > 0 for own in record.outlines or [[]] * len(record.boxes)], bool)


def label_masks(record: ImageRecord) -> list[Mask]:
    """The pixels of each label of an image: those of its outline, or else of its box."""
    return [
        Mask.of_outline(outline, record.height, record.width) if outline else Mask.of_box(box)
        for box, outline in zip(record.boxes, record.outlines or [[]] * len(record.boxes), strict=True)
    ]


def tolerated_labels(record: ImageRecord, categories: Sequence[Category], limits: Limits) -> np.ndarray:
    """Whether each label of an image is within `limits`, for a model of these classes."""
    size = record.height, record.width
    if misfit := limits.misfit(*size):
        raise UserError(f"{record.path}: {misfit}")
    shapes = (
        np.array([Mask.of_outline(own, *size) for own in record.outlines], object)
        if record.outlines
        else None
    )
    labels, named = record.classes.clip(max=len(categories)), [*categories, Category(-1, "")]
    return limits.tolerated(Detections(record.boxes, np.ones(len(labels)), labels, named, shapes, size))


def _within(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    return (limits[0] <= values) & (values <= limits[1])
