"""Flip averaging: a dense head sees an image and its mirror images, and each cell takes their mean."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.modeling.ops.boxes import take

from .dense import DenseOutput

_LARGEST_FLIPPED = 256  # pixels; up to here each further view costs only milliseconds
# Each view is the axes that it flips, where 0 is y and 1 is x.
Views = Sequence[Sequence[int]]
MIRRORED, EVERY_FLIP = ((1,),), ((1,), (0,), (0, 1))


class DensePass(NamedTuple):
    """One pass of a batch, from the backbone to the dense head."""

    maps: dict[str, Tensor]  # the backbone's
    levels: list[Tensor]  # the pyramid's
    output: DenseOutput


def adapt_flips(keys: CfgNode, cfg: CfgNode, advice: Advice) -> None:
    """Fill in the FLIP_AVERAGING of a detector's `keys`, if it was left to the data."""
    if keys.FLIP_AVERAGING == "auto":
        cheap = not advice.tiled and advice.size <= _LARGEST_FLIPPED
        keys.FLIP_AVERAGING = "on" if cheap and cfg.INPUT.AUGMENT.HORIZONTAL_FLIP else "off"


def views_of(keys: CfgNode, cfg: CfgNode) -> Views:
    """The flips that a detector with these `keys` averages. An upside-down view must have been trained."""
    if keys.FLIP_AVERAGING != "on":
        return ()
    return EVERY_FLIP if cfg.INPUT.AUGMENT.VERTICAL_FLIP else MIRRORED


class FlippedBatch:
    """B images and their `views`, V in all. A tensor of (V·B)×… holds the images first, then each view.

    Args:
        images, sizes: as for `Detector.candidates`.
        strides: those of the dense head.
    """

    def __init__(self, images: Tensor, sizes: Tensor, strides: Sequence[int], views: Views) -> None:
        self._images, self._sizes, self._strides, self._views = images, sizes, strides, [(), *views]
        # Only the cells that hold the image are flipped: training shows padding below and to the right alone.
        self._spans = (sizes + max(strides) - 1) // max(strides) * max(strides)

    def run(self, network: Callable[[Tensor, Tensor], DensePass]) -> DensePass:
        """The levels and the output of every view, but the maps of the images alone."""
        if len(self._views) == 1:
            return network(self._images, self._sizes)
        inputs = [
            _flipped(self._images, self._spans, axes).contiguous(memory_format=torch.channels_last)
            for axes in self._views
        ]
        if torch.onnx.is_in_onnx_export():
            # An ONNX graph that uses its weights in several passes is four times as slow in INT8.
            joint = network(torch.cat(inputs), self.repeated(self._sizes))
            return joint._replace(maps=dict(zip(joint.maps, self.plain(joint.maps.values()), strict=True)))
        plain = network(inputs[0], self._sizes)
        levels, outputs = zip(plain[1:], *(network(own, self._sizes)[1:] for own in inputs[1:]), strict=True)
        joined = {name: torch.cat([getattr(own, name) for own in outputs]) for name in ("boxes", "logits")}
        return DensePass(
            plain.maps, list(map(torch.cat, zip(*levels, strict=True))), plain.output._replace(**joined)
        )

    def plain(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Each (V·B)×… tensor without the views."""
        return [own[: self._images.shape[0]] for own in tensors]

    def repeated(self, values: Tensor) -> Tensor:
        """From B×… to (V·B)×…."""
        return torch.cat([values] * len(self._views))

    def by_view(self, values: Tensor) -> Tensor:
        """From (V·B)×K×n to V×B×K×n."""
        return values.reshape(len(self._views), -1, values.shape[1], values.shape[2])

    def mirrored(self, corners: Tensor) -> Tensor:
        """(V·B)×K×4 corners, from the images' frame to each view's, or back."""
        boxes = []
        for own, axes in zip(self.by_view(corners), self._views, strict=True):
            sides = list(own.unbind(2))
            for axis in axes:
                span, start, end = self._spans[:, axis, None], 1 - axis, 3 - axis
                sides[start], sides[end] = span - sides[end], span - sides[start]
            boxes.append(torch.stack(sides, 2))
        return torch.cat(boxes)

    @cached_property
    def cells(self) -> Tensor:
        """(V·B)×K: for each cell of the head, the one that covers the same pixels in the view."""
        return torch.cat([_flipped_cells(self._images, self._spans, self._strides, a) for a in self._views])

    def mean(self, output: DenseOutput) -> tuple[Tensor, Tensor]:
        """The B×K×4 corners and B×K×classes scores of each cell, as means over the views."""
        if len(self._views) == 1:
            return output.boxes, output.logits.sigmoid()
        boxes, logits = (
            self.by_view(take(own, self.cells)) for own in (self.mirrored(output.boxes), output.logits)
        )
        # A view that sees nothing in a cell has no box worth counting there.
        # onnxruntime's own sigmoid is too coarse near 0 to weigh by, and a sure model would fail to export.
        weights = 1 / (1 + (-logits.amax(3, keepdim=True)).exp()) + 1e-12
        return (weights / weights.sum(0) * boxes).sum(0), logits.sigmoid().mean(0)


def _flipped_cells(images: Tensor, spans: Tensor, strides: Sequence[int], axes: Sequence[int]) -> Tensor:
    cells, start = [], 0
    for stride in strides:
        rows, columns = images.shape[2] // stride, images.shape[3] // stride
        grid = start + torch.arange(rows * columns, device=images.device).view(1, 1, rows, columns)
        cells.append(_flipped(grid.expand(images.shape[0], -1, -1, -1), spans // stride, axes).flatten(1))
        start = start + rows * columns
    return torch.cat(cells, 1)


def _flipped(maps: Tensor, spans: Tensor, axes: Sequence[int]) -> Tensor:
    """B×C×H×W maps, each with as many of its first rows or columns reversed as the B×2 `spans` say."""
    for axis in axes:
        places, span = torch.arange(maps.shape[2 + axis], device=maps.device), spans[:, axis, None]
        order = torch.where(places < span, span - 1 - places, places)
        maps = maps.gather(2 + axis, order[:, None].unsqueeze(3 - axis).expand_as(maps))
    return maps
