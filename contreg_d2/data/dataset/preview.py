"""A contact sheet of a data set, as the network will see it."""

import posixpath
from collections import defaultdict
from itertools import chain, zip_longest

import numpy as np
from PIL import Image, ImageDraw

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.runtime.imaging.drawing import class_colour, contact_sheet, draw_boxes
from contreg_d2.runtime.imaging.images import read_image

_PICTURES = 24
_COLUMNS = 4
_SIDE = 400
_LARGEST_OUTLINED = 25_000_000  # pixels; a colour copy of a larger image costs too much memory
_MOST_TAGS = 12  # more would bury the picture; colours still tell the classes apart


def preview(
    dataset: Dataset, advice: Advice, intensity_range: tuple[float, float] | None, max_pixels: int
) -> Image.Image:
    """A sheet of up to 24 pictures with their boxes and outlines, covering the classes and the notes.

    Where tiling is advised, each image is followed by a tile around its smallest box.
    """
    panels = [
        panel
        for split, record in _sample(dataset, _PICTURES // 2 if advice.tiled else _PICTURES)
        for panel in _panels(
            read_image(record.path, intensity_range, max_pixels), record, split, dataset, advice
        )
    ]
    return contact_sheet([picture for picture, _ in panels], [caption for _, caption in panels], _COLUMNS)


def _panels(
    image: np.ndarray, record: ImageRecord, split: str, dataset: Dataset, advice: Advice
) -> list[tuple[Image.Image, str]]:
    caption = f"{posixpath.basename(record.name)}\n{split}, {record.width:,} × {record.height:,}"
    image = _with_outlines(image, record)
    whole = _draw(image, record.boxes, record.classes, dataset), caption
    if not advice.tiled:
        return [whole]
    side = round(advice.size / advice.scale)
    left, top = _tile_corner(record, side)
    tile = image[top : top + side, left : left + side]
    boxes = (record.boxes - [left, top] * 2).clip(0, [tile.shape[1], tile.shape[0]] * 2)
    inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
    close_up = _draw(tile, boxes[inside], record.classes[inside], dataset)
    return [whole, (close_up, f"its {side:,} px tile at x {left:,}, y {top:,}")]


def _with_outlines(image: np.ndarray, record: ImageRecord) -> np.ndarray:
    if not record.outlines or record.width * record.height > _LARGEST_OUTLINED:
        return image
    picture = Image.fromarray(image.squeeze(2) if image.shape[2] == 1 else image).convert("RGB")
    pen = ImageDraw.Draw(picture)
    for label, polygons in zip(record.classes.tolist(), record.outlines, strict=True):
        for points in polygons:
            closed = np.concatenate([points, points[:1]]).clip(0, picture.size) - 0.5
            pen.line(closed.ravel().tolist(), class_colour(label), max(1, max(picture.size) // (2 * _SIDE)))
    return np.asarray(picture)


def _sample(dataset: Dataset, count: int) -> list[tuple[str, ImageRecord]]:
    """Images that the notes name, images of each class, and images without boxes, in turn."""
    notes = "\n".join(dataset.notes)
    kinds = defaultdict(list)
    for split, records in dataset.splits.items():
        for record in records:
            noted = [-2] if record.name in notes else []
            for kind in noted + (sorted(set(record.classes.tolist())) or [-1]):
                kinds[kind].append((split, record))
    # Neighbours by name are often near copies, so each kind is taken at even steps.
    spread = [kinds[kind][:: max(1, len(kinds[kind]) * len(kinds) // count)] for kind in sorted(kinds)]
    in_turn = filter(None, chain(*zip_longest(*spread), *kinds.values()))
    return list(dict.fromkeys(in_turn))[:count]


def _tile_corner(record: ImageRecord, side: int) -> list[int]:
    size = np.array([record.width, record.height])
    centre = size / 2
    if len(record.boxes):
        smallest = (record.boxes[:, 2:] - record.boxes[:, :2]).prod(1).argmin()
        centre = record.boxes[smallest].reshape(2, 2).mean(0)
    return [int(value) for value in np.maximum(np.minimum(centre - side / 2, size - side), 0)]


def _draw(image: np.ndarray, boxes: np.ndarray, classes: np.ndarray, dataset: Dataset) -> Image.Image:
    labels = classes.tolist()
    tags = [
        dataset.categories[label].name if len(labels) <= _MOST_TAGS or labels.index(label) == index else ""
        for index, label in enumerate(labels)
    ]
    return draw_boxes(image, boxes, tags, [class_colour(label) for label in labels], _SIDE)
