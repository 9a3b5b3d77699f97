"""What `inspect` shows of a data set: figures, words, and a contact sheet as the network will see it."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np
from PIL import Image, ImageDraw
from tabulate import tabulate

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.data.dataset.sorting import SORTED, SURFACE_CONFIG
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.runtime.drawing import class_colour, contact_sheet, draw_boxes
from contreg_d2.runtime.imaging.images import read_image
from contreg_d2.runtime.outlines import Mask

_PERCENTILES = (0, 10, 50, 90, 100)
_PICTURES = 24
_COLUMNS = 4
_SIDE = 400
_LARGEST_OUTLINED = 25_000_000  # pixels; a colour copy of a larger image costs too much memory
_MOST_TAGS = 12  # more would bury the picture; colours still tell the classes apart
_WITHOUT_BOXES = f"""Advice
  Without boxes no detector can be trained, but the surface model can: use the config {SURFACE_CONFIG}."""


def describe(dataset: Dataset, advice: Advice, intensity_range: tuple[float, float] | None) -> str:
    """What `inspect` prints: counts, sizes, the defect-free images, the notes and the advice."""
    records = every_image(dataset)
    heading = f"{dataset.root}\nFormat: {dataset.format}. Splits: {dataset.split_origin}."
    if intensity_range:
        heading += "\nImages deeper than 8 bits: {:g} to {:g} becomes 0 to 255.".format(*intensity_range)
    notes = [f"  - {_printable(note)}" for note in dataset.notes] or ["  Nothing was repaired or left out."]
    if dataset.good:
        counts = ", ".join(f"{split} {len(parts):,}" for split, parts in dataset.good.items())
        heading += f"\nGood parts, apart from the splits below: {counts}."
    boxed = dataset.format != SORTED
    sections = [
        heading,
        *([_by_split(dataset), _by_class(dataset)] if boxed else [_by_verdict(dataset)]),
        _sizes(records, boxed),
        *([_defect_free(dataset.defect_free)] if dataset.defect_free else []),
        "\n".join(["Notes", *notes]),
        _advice(advice) if boxed else _WITHOUT_BOXES,
    ]
    # A file name need not be valid text.
    return "\n\n".join(sections).encode(errors="backslashreplace").decode()


def every_image(dataset: Dataset) -> list[ImageRecord]:
    """The records of all splits, train first. An image that is in two comes once."""
    records: dict[str, ImageRecord] = {}
    for split in dataset.splits.values():
        for record in split:
            records.setdefault(record.name, record)
    return list(records.values())


def covered_area(boxes: np.ndarray) -> float:
    """The area of the union of N×4 boxes."""
    boxes = boxes[boxes[:, 1].argsort()]
    edges = np.unique(boxes[:, 0::2])
    area = 0.0
    for left, width in zip(edges, np.diff(edges), strict=False):
        tops, bottoms = boxes[(boxes[:, 0] <= left) & (left < boxes[:, 2])][:, 1::2].T
        reached = np.maximum.accumulate(np.concatenate([[-np.inf], bottoms]))[:-1]
        area += width * (bottoms - np.maximum(tops, reached)).clip(0).sum()
    return float(area)


def _by_split(dataset: Dataset) -> str:
    def counts(records: list[ImageRecord]) -> list[float]:
        return [
            len(records),
            sum(not len(record.boxes) for record in records),
            sum(len(record.boxes) for record in records),
            sum(covered_area(record.boxes) / (record.width * record.height) for record in records),
        ]

    totals = {split: counts(records) for split, records in dataset.splits.items()}
    totals["all"] = [sum(column) for column in zip(*totals.values(), strict=True)]
    rows = [
        [
            split,
            f"{images:,}",
            f"{empty:,}",
            f"{boxes:,}",
            f"{_short(100 * covered / images)} %" if images else "-",
        ]
        for split, (images, empty, boxes, covered) in totals.items()
    ]
    return _table(["split", "images", "without boxes", "boxes", "surface inside boxes"], rows)


def _by_class(dataset: Dataset) -> str:
    rows = [[_printable(category.name), str(category.id)] for category in dataset.categories]
    for records in dataset.splits.values():
        boxes = Counter(label for record in records for label in record.classes.tolist())
        images = Counter(label for record in records for label in set(record.classes.tolist()))
        for label, row in enumerate(rows):
            row.append(f"{boxes[label]:,} in {images[label]:,}" if boxes[label] else "-")
    return _table(["boxes in images", "id", *dataset.splits], rows)


def _by_verdict(dataset: Dataset) -> str:
    kinds = [Counter(tuple(record.classes.tolist()) for record in own) for own in dataset.splits.values()]
    names: dict[tuple[int, ...], str] = {(): "good"}
    names |= {(label,): category.name for label, category in enumerate(dataset.categories)}
    rows = [[_printable(name), *(f"{counts[kind]:,}" for counts in kinds)] for kind, name in names.items()]
    return _table(["images", *dataset.splits], rows)


def _sizes(records: list[ImageRecord], boxed: bool) -> str:
    sides = np.concatenate([record.boxes[:, 2:] - record.boxes[:, :2] for record in records])
    measures = {
        "image width, px": np.array([record.width for record in records]),
        "image height, px": np.array([record.height for record in records]),
        "box width, px": sides[:, 0],
        "box height, px": sides[:, 1],
        "box sqrt(area), px": np.sqrt(sides.prod(1)),
        "boxes in an image": np.array([len(record.boxes) for record in records]),
    }
    rows = [
        [name, *map(_short, np.percentile(values, _PERCENTILES, method="nearest"))]
        for name, values in measures.items()
        if len(values) and (boxed or name.startswith("image"))
    ]
    return _table(["size", "least", "10 %", "median", "90 %", "most"], rows)


def _defect_free(evidence: dict[str, str]) -> str:
    counts = Counter((posixpath.dirname(name) or ".", reason) for name, reason in evidence.items())
    rows = [[_printable(folder), f"{count:,}", reason] for (folder, reason), count in sorted(counts.items())]
    headers = ["defect-free images in", "images", "evidence"]
    return str(tabulate(rows, headers, disable_numparse=True, colalign=["left", "right", "left"]))


def _advice(advice: Advice) -> str:
    lines = [f"  {setting:<29} {why}" for setting, why in advice.settings().items()]
    return "\n".join(["Advice, from the train split", *lines])


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    alignment = ["left"] + ["right"] * (len(headers) - 1)
    return str(tabulate(rows, headers, disable_numparse=True, colalign=alignment if rows else None))


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _printable(text: str) -> str:
    """Keep a name from moving the cursor or recolouring the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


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
        for points in Mask.of_outline(polygons, record.height, record.width).polygons():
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
