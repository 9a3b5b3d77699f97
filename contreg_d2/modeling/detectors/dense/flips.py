"""Flip averaging: the head's candidates for flipped views of an image, brought together cell by cell."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from contreg_d2.modeling.heads.dense import DenseOutput

# Each view is the axes that it flips, where 0 is y and 1 is x.
MIRRORED, EVERY_FLIP = ((1,),), ((1,), (0,), (0, 1))


def average_flips(
    predict: Callable[[Tensor], DenseOutput],
    images: Tensor,
    sizes: Tensor,
    strides: Sequence[int],
    views: Sequence[Sequence[int]],
) -> tuple[Tensor, Tensor]:
    """The corners and scores of `Detector.candidates`, averaged over the images and their `views`."""
    # Only the cells that hold the image are flipped: training shows padding below and to the right alone.
    spans = (sizes + max(strides) - 1) // max(strides) * max(strides)
    plain = predict(images)
    boxes, scores = [plain.boxes], [plain.logits.sigmoid()]
    for axes in views:
        output = predict(_flipped(images, spans, axes).contiguous(memory_format=torch.channels_last))
        corners = list(output.boxes.unbind(2))
        for axis in axes:
            span, start, end = spans[:, axis, None], 1 - axis, 3 - axis
            corners[start], corners[end] = span - corners[end], span - corners[start]
        cells = _flipped_cells(images, spans, strides, axes)
        for found, values in ((boxes, torch.stack(corners, 2)), (scores, output.logits.sigmoid())):
            found.append(values.gather(1, cells[..., None].expand_as(values)))
    # A view that sees nothing in a cell has no box worth counting there.
    weights = torch.stack(scores).amax(3, keepdim=True) + 1e-12
    return (weights / weights.sum(0) * torch.stack(boxes)).sum(0), torch.stack(scores).mean(0)


def _flipped_cells(images: Tensor, spans: Tensor, strides: Sequence[int], axes: Sequence[int]) -> Tensor:
    """B×K: for each cell of the head, the one that covers the same pixels in the view."""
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
