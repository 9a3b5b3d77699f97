"""The endless stream of training samples. Sample n depends on the seed and n alone.

So a resumed run, any number of workers or ranks, and two arms of a study all see the same data.
"""

import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances, PolygonMasks
from tqdm import tqdm

from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runtime.outlines import box_polygon
from contreg_d2.runtime.pipeline import Window, network_pixels

from . import augment
from .augment import NOT_A_TARGET, Sample, rescale

logger = logging.getLogger(__name__)

_MOST_OPTIONAL = 1000
_EMPTY_TILE_TRIES = 30
_FRACTION_BITS = 4


class ImageCache:
    """Decoded images, indexed like `records`, shrunk to `longest_side` or, for tiling, by `scale`.

    `optional` images follow them in the index. Only the first thousand are kept, if there is room, and the
    others are decoded at each use.
    """

    def __init__(
        self,
        records: Sequence[ImageRecord],
        read: Callable[[Path], np.ndarray],
        longest_side: int | None,
        folder: Path,
        scale: float = 1.0,
        optional: Sequence[ImageRecord] = (),
    ) -> None:
        self._records, self._read = [*records, *optional], read
        self._longest_side, self._scale = longest_side, scale
        self._places: list[tuple[int, tuple[int, ...]]] = []
        folder.mkdir(parents=True, exist_ok=True)
        # The system removes it however the process ends.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        spare = shutil.disk_usage(folder).free // 2
        wanted = range(len(records) + min(len(optional), _MOST_OPTIONAL))
        for index in tqdm(wanted, desc="decoding", unit="image", delay=2, leave=False, disable=None):
            pixels = np.ascontiguousarray(self._decode(index))
            if self._file.tell() + pixels.nbytes > spare:
                problem = f"the decoded images would fill more than half of the free space in {folder}"
                if longest_side is None and index < len(records):
                    raise UserError(f"{problem}; set DATALOADER.CACHE_DIR to a folder on a larger disk")
                logger.warning(f"Training will be slower: {problem}, so some are decoded at each use.")
                break
            self._places.append((self._file.tell(), pixels.shape))
            self._file.write(pixels.data)
        self._file.flush()

    def __getitem__(self, index: int) -> np.ndarray:
        if index >= len(self._places):
            return self._decode(index)
        offset, shape = self._places[index]
        # A fresh mapping each time, so that the pages read do not pile up in this process.
        return np.memmap(self._file, np.uint8, "r", offset, shape)

    def _decode(self, index: int) -> np.ndarray:
        pixels = self._read(self._records[index].path)
        scale = self._longest_side / max(pixels.shape[:2]) if self._longest_side else self._scale
        return rescale(pixels, scale) if scale < 1 else pixels


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The keys under INPUT.AUGMENT."""

    horizontal_flip: float = 0.0
    vertical_flip: float = 0.0
    quarter_turn: float = 0.0
    scale: Sequence[float] = (1.0, 1.0)
    stretch: float = 0.0
    warp: float = 0.0
    crop: float = 0.0
    crop_min_side: float = 0.6
    brightness: float = 0.0
    contrast: float = 0.0
    mosaic: float = 0.0
    mixup: float = 0.0
    copy_paste: float = 0.0
    close_mosaic: float = 0.0
    close_scale: float = 0.0

    @property
    def largest_zoom(self) -> float:
        return self.scale[1] / (self.crop_min_side if self.crop else 1)


@dataclass(frozen=True)
class SampleSource:
    """What a sample shows: an image, a tile on one of its boxes, any good part, or else any empty tile."""

    image: int | None = None
    box: int | None = None
    good: bool = False


def epoch_sources(
    records: Sequence[ImageRecord], tiled: bool, empty_share: float, good: bool = False
) -> list[SampleSource]:
    """An epoch shows each image once or, tiled, each box once along with the set share of empty tiles.

    With `good`, good parts make up that share beside whole images, or half of it among tiles. So an epoch
    does not grow with their number.
    """
    odds = empty_share / (1 - empty_share)
    if not tiled:
        images = [SampleSource(image) for image in range(len(records))]
        return images + [SampleSource(good=True)] * round(len(images) * odds * good)
    defects = [
        SampleSource(i, box)
        for i, record in enumerate(records)
        for box in np.flatnonzero(~record.crowd).tolist()
    ]
    empty = round(len(defects) * empty_share / (1 - empty_share))
    return defects + [SampleSource(good=good and number % 2 == 0) for number in range(empty)]


@dataclass(kw_only=True)
class TrainingStream:
    """The samples of a run, by number. Each is an image or a crop of `size` pixels, augmented."""

    records: Sequence[ImageRecord]
    images: ImageCache  # of `records`, and then of `good`
    subjects: Sequence[SampleSource]  # of one epoch
    size: int
    tiled: bool
    min_visible: float
    augmentation: Augmentation
    length: int  # the samples in the whole run
    seed: int
    bgr: bool = False
    outlines: bool = False  # whether samples have a `region_mask`
    masks: bool = False  # whether targets have `gt_masks`, which are empty for a box without an outline
    scale: float = 1.0  # of the images that tiles are cut from
    good: Sequence[ImageRecord] = ()
    labelled: bool = True  # False if the images may hold defects that have no box

    def __post_init__(self) -> None:
        self._epoch, self._order = -1, np.empty(0, int)
        areas = np.array([record.width * record.height for record in self.records], float)
        self._area_shares = areas / areas.sum()

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One input in Detectron2's form, with the wrapper's `valid` and `region_boxes`."""
        sample = self._compose(index)
        boxes, targets = torch.tensor(sample.boxes, dtype=torch.float32), sample.targets(self.min_visible)
        classes = torch.tensor(sample.classes[targets], dtype=torch.int64)
        item: dict[str, Any] = {
            "image": torch.from_numpy(network_pixels(sample.pixels, self.bgr)),
            "instances": Instances(sample.valid.shape, gt_boxes=Boxes(boxes[targets]), gt_classes=classes),
            "region_boxes": boxes,
            "valid": torch.from_numpy(sample.valid.copy()),
        }
        if sample.certainties is not None:
            item["instances"].gt_certainties = torch.tensor(sample.certainties[targets], dtype=torch.float32)
        if self.masks:
            flat = [[points.ravel() for points in polygons] for polygons in sample.outlines]
            item["instances"].gt_masks = PolygonMasks(flat)[torch.from_numpy(targets)]
        if self.outlines:
            item["region_mask"] = torch.from_numpy(_draw_regions(sample))
        return item if self.labelled else item | {"labelled": False}

    def _compose(self, index: int) -> Sample:
        epoch, position = divmod(index, len(self.subjects))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.subjects))
        rng, chances = np.random.default_rng([self.seed, 1, index]), self.augmentation
        if chances.close_scale > 0 and index >= self.length * (1 - chances.close_scale):
            chances = replace(chances, scale=(1.0, 1.0), stretch=0.0)
        sample = self._view(self.subjects[self._order[position]], chances, rng)
        if index >= self.length * (1 - chances.close_mosaic):
            return sample

        def another() -> Sample:
            return self._view(self.subjects[int(rng.integers(len(self.subjects)))], chances, rng)

        if rng.random() < chances.mosaic:
            parts = [sample, another(), another(), another()]
            sample = augment.mosaic([parts[i] for i in rng.permutation(4)], self.size, rng)
        if rng.random() < chances.copy_paste:
            sample = augment.copy_paste(sample, another(), self.min_visible, rng)
        if rng.random() < chances.mixup:
            sample = augment.mixup(sample, another())
        return sample

    def _view(self, source: SampleSource, chances: Augmentation, rng: np.random.Generator) -> Sample:
        """One image or tile: scaled, cropped, turned and relit."""
        sample = self._cut(source, chances, rng)
        if chances.stretch:
            factor = 1 - rng.uniform(0, chances.stretch)
            sample = augment.squeeze(sample, factor, axis=int(rng.random() >= 0.5))
        if rng.random() < chances.horizontal_flip:
            sample = augment.flip_horizontally(sample)
        if rng.random() < chances.vertical_flip:
            sample = augment.flip_vertically(sample)
        if rng.random() < chances.quarter_turn:
            sample = augment.quarter_turn(sample, clockwise=rng.random() < 0.5)
        # No draw when it is off, so that a stopped run of an earlier release resumes on the same samples.
        if chances.warp and rng.random() < chances.warp:
            sample = augment.warp(sample, rng)
        if chances.brightness or chances.contrast:
            brightness, contrast = 1 + rng.uniform(-1, 1, 2) * [chances.brightness, chances.contrast]
            sample = augment.relight(sample, brightness, contrast)
        return sample

    def _cut(self, source: SampleSource, chances: Augmentation, rng: np.random.Generator) -> Sample:
        zoom = math.exp(rng.uniform(*np.log(chances.scale)))
        kept = rng.uniform(chances.crop_min_side, 1, 2) if rng.random() < chances.crop else np.ones(2)
        for _ in range(_EMPTY_TILE_TRIES):
            record, pixels = self._image(source, rng)
            extent = np.array([pixels.shape[1], pixels.shape[0]])
            boxes = record.boxes * np.tile(extent / [record.width, record.height], 2)
            # The side of the source square that would fill the network's input.
            cached = extent.max() / max(record.width, record.height)
            reach = (self.size * cached / self.scale if self.tiled else extent.max()) / zoom
            sides = np.floor(np.minimum(reach, extent) * kept + 1e-6).astype(int).clip(1)
            window = _random_window(extent, sides, None if source.box is None else boxes[source.box], rng)
            if source.image is not None or not augment.touches(boxes, window).any():
                break
        view = rescale(window.cut(pixels), min(self.size / (reach * kept.max()), self.size / sides.max()))
        height, width = view.shape[:2]
        boxes = (boxes - np.tile(window[:2], 2)) * np.tile([width, height] / sides, 2)
        # A box larger than the input can never be seen whole, so it is measured against what could be.
        uncut_areas = np.minimum(boxes[:, 2:] - boxes[:, :2], self.size).prod(1)
        classes = np.where(record.crowd, NOT_A_TARGET, record.classes)
        colour = view if view.shape[2] == 3 else cv2.cvtColor(view, cv2.COLOR_GRAY2RGB)
        valid = np.ones((height, width), bool)
        outlines: list[list[np.ndarray]] = [[]] * len(boxes)
        if record.outlines and (self.outlines or self.masks or chances.warp):
            to_cached, to_view = extent / [record.width, record.height], [width, height] / sides
            for index in np.flatnonzero(augment.touches(boxes, Window(0, 0, width, height))):
                outlines[index] = [
                    (points * to_cached - window[:2]) * to_view for points in record.outlines[index]
                ]
        return augment.clip_boxes(
            Sample(colour, valid, boxes, classes, uncut_areas, outlines, record.certainties)
        )

    def _image(self, source: SampleSource, rng: np.random.Generator) -> tuple[ImageRecord, np.ndarray]:
        if source.good:
            part = int(rng.integers(len(self.good)))
            return self.good[part], self.images[len(self.records) + part]
        image = source.image
        if image is None:
            image = int(rng.choice(len(self.records), p=self._area_shares))
        return self.records[image], self.images[image]


def _random_window(
    extent: np.ndarray, sides: np.ndarray, box: np.ndarray | None, rng: np.random.Generator
) -> Window:
    """A window inside an image of `extent` (width, height). Given a `box`, it holds the box's centre."""
    low, high = np.zeros(2), extent - sides
    if box is not None:
        centre = (box[:2] + box[2:]) / 2
        # Drawn before clipping, so that a defect at the image's edge is sometimes at the tile's too.
        low, high = centre - 0.95 * sides, centre - 0.05 * sides
    x, y = rng.uniform(low, high).round().clip(0, extent - sides).astype(int).tolist()
    return Window(x, y, x + int(sides[0]), y + int(sides[1]))


def _draw_regions(sample: Sample) -> np.ndarray:
    """H×W bool: the pixels that a defect touches. A box without an outline counts whole."""
    mask = np.zeros(sample.valid.shape, np.uint8)
    for box, outline in zip(sample.boxes, sample.outlines, strict=True):
        for polygon in outline or [box_polygon(box)]:
            # OpenCV counts from the centres of pixels. One at a time, since it leaves overlaps empty.
            points = ((polygon - 0.5) * 2**_FRACTION_BITS).round().astype(np.int32)
            cv2.fillPoly(mask, [points], 1, shift=_FRACTION_BITS)
    return mask.astype(bool)
