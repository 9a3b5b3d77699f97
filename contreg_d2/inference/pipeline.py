"""From whole images to detections. Evaluation and prediction both go through here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances

from contreg_d2.data.records import Category
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.images import DEFAULT_MAX_PIXELS, read_image
from contreg_d2.runtime.merging import merge_tiles
from contreg_d2.runtime.windows import Window, network_pixels, rescale, tile_grid

Key = TypeVar("Key")
Network = Callable[[list[dict[str, Any]]], list[dict[str, Instances]]]


class _Piece(NamedTuple):
    number: int  # of its image
    key: Any
    window: Window


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    categories: Sequence[Category]
    size: int
    tiled: bool
    overlap: float = 0.2
    intensity_range: tuple[float, float] | None = None
    max_pixels: int = DEFAULT_MAX_PIXELS
    bgr: bool = False
    batch_size: int = 8
    max_detections: int = 100

    @classmethod
    def from_config(cls, cfg: CfgNode, categories: Sequence[Category]) -> "Pipeline":
        return cls(
            categories=categories,
            size=cfg.INPUT.SIZE,
            tiled=cfg.INPUT.TILING.MODE == "on",
            overlap=cfg.INPUT.TILING.OVERLAP,
            intensity_range=tuple(cfg.INPUT.INTENSITY_RANGE) or None,
            max_pixels=cfg.DATASETS.MAX_PIXELS or DEFAULT_MAX_PIXELS,
            bgr=cfg.INPUT.FORMAT == "BGR",
            batch_size=cfg.TEST.IMS_PER_BATCH,
            max_detections=cfg.TEST.DETECTIONS_PER_IMAGE,
        )

    def read(self, path: Path) -> np.ndarray:
        return read_image(path, self.intensity_range, self.max_pixels)

    def detect(
        self, network: Network, images: Iterable[tuple[Key, np.ndarray]]
    ) -> Iterator[tuple[Key, Detections]]:
        """Each key with its image's detections, in order. Images are taken as batches need them."""
        for _, results in groupby(self._run(network, self._pieces(images)), lambda result: result[0].number):
            pieces, found = zip(*results, strict=True)
            yield pieces[0].key, self._join([piece.window for piece in pieces], found)

    def _pieces(self, images: Iterable[tuple[Key, np.ndarray]]) -> Iterator[tuple[_Piece, dict[str, Any]]]:
        for number, (key, pixels) in enumerate(images):
            height, width = pixels.shape[:2]
            side = self.size if self.tiled else max(height, width)
            for window in tile_grid(height, width, side, self.overlap):
                view = window.cut(pixels)
                image = torch.from_numpy(network_pixels(rescale(view, self.size / side), self.bgr))
                yield (
                    _Piece(number, key, window),
                    {"image": image, "height": view.shape[0], "width": view.shape[1]},
                )

    def _run(
        self, network: Network, pieces: Iterator[tuple[_Piece, dict[str, Any]]]
    ) -> Iterator[tuple[_Piece, tuple[np.ndarray, ...]]]:
        while batch := list(islice(pieces, self.batch_size)):
            with torch.no_grad():
                outputs = network([inputs for _, inputs in batch])
            for (piece, _), output in zip(batch, outputs, strict=True):
                found = output["instances"].to("cpu")
                fields = (found.pred_boxes.tensor, found.scores.float(), found.pred_classes)
                yield piece, tuple(field.numpy().copy() for field in fields)

    def _join(self, windows: list[Window], found: Sequence[tuple[np.ndarray, ...]]) -> Detections:
        boxes, scores, labels = (np.concatenate(parts) for parts in zip(*found, strict=True))
        if len(windows) > 1:
            tiles = np.repeat(windows, [len(parts[0]) for parts in found], axis=0)
            boxes = boxes + tiles[:, [0, 1, 0, 1]]
            extent = (windows[-1].x1, windows[-1].y1)
            boxes, scores, labels = merge_tiles(boxes, scores, labels, tiles, extent, self.max_detections)
        return Detections(boxes.astype(float), scores.astype(float), labels, self.categories)
