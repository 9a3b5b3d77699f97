"""Pictures of the worst misses, the worst false alarms, the most suspect labels and changed verdicts."""

import base64
import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from contreg_d2.errors import UserError
from contreg_d2.evaluation.examples import Mark
from contreg_d2.evaluation.paired import Change
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runs.scores import Picture, read_gallery
from contreg_d2.runtime.drawing import contact_sheet, draw_boxes, with_heat
from contreg_d2.runtime.imaging.images import read_image
from contreg_d2.runtime.pipeline import Pipeline

_SIDE = 300  # pixels on the page
_LEAST_CROP = 48  # pixels of the image
_CONTEXT = 3  # a crop's side, in sides of what it is about
_LABEL, _DETECTION, _NEIGHBOUR = (240, 228, 66), (255, 90, 54), (86, 180, 233)
_DOUBT = (204, 121, 255)


@dataclass(frozen=True)
class Card:
    """One picture, as a JPEG in base64 or "" if its image is gone, with the lines under it."""

    jpeg: str
    finding: str
    detail: str
    source: str


def gallery_cards(folder: RunFolder) -> dict[str, list[Card]]:
    """The cards of "misses", "false_alarms" and "suspects", or {} for a folder without examples."""
    gallery = read_gallery(folder)
    if gallery is None:
        return {}

    @lru_cache(maxsize=1)
    def read(path: str) -> np.ndarray:
        return read_image(Path(path), gallery.intensity_range, gallery.max_pixels)

    kinds = {"misses": gallery.misses, "false_alarms": gallery.false_alarms, "suspects": gallery.suspects}
    return {
        kind: [
            _card(picture, read, "Best guess:" if kind == "misses" else "Detected") for picture in pictures
        ]
        for kind, pictures in kinds.items()
    }


def draw_change(change: Change, pipelines: Sequence[Pipeline]) -> bytes:
    """A JPEG of the image under A and under B, or nothing if neither can read it.

    A large image is cut to the place that stopped the part, or else to a label. Of a file with several
    pages, it shows the one that stopped the part.
    """
    verdicts = (change.a, change.b)
    page = next(verdict.page for verdict in verdicts if not verdict.passed)
    images: dict[Any, np.ndarray] = {}
    readings = [(own.intensity_range, own.max_pixels) for own in pipelines]
    for reading in dict.fromkeys(readings):
        with suppress(UserError, OSError):
            images[reading] = read_image(change.record.path, *reading, page)
    if not images:
        return b""
    fallback, labels = next(iter(images.values())), change.record.boxes[: 0 if page else None]
    here = [verdict for verdict in verdicts if verdict.page == page]
    found = [own for verdict in here for own in (verdict.defects, verdict.doubts) if len(own)]
    places = [*(own.boxes[own.scores.argmax()] for own in found), *labels, [0, 0, *fallback.shape[1::-1]]]
    start, sides = _crop(np.reshape(places[0], (2, 2)), fallback, _SIDE)
    (x0, y0), (x1, y1), panels = start, start + sides, []
    for reading, verdict in zip(readings, verdicts, strict=True):
        groups = [(labels, _LABEL)]
        if verdict.page == page:
            groups += [(verdict.doubts.boxes, _DOUBT), (verdict.defects.boxes, _DETECTION)]
        boxes = np.vstack([own for own, _ in groups]) - np.tile(start, 2)
        colours = [colour for own, colour in groups for _ in own]
        shown = (boxes[:, 2:] > 0).all(1) & (boxes[:, :2] < sides).all(1)
        view = images.get(reading, fallback)[y0:y1, x0:x1]
        panels.append(draw_boxes(view, boxes[shown], [""] * shown.sum(), [*compress(colours, shown)], _SIDE))
    whole = tuple(sides) == fallback.shape[1::-1]
    place = "" if whole else f"\nx {x0} to {x1}, y {y0} to {y1}"
    place += f"\npage {page + 1}" if page else ""
    return _jpeg(contact_sheet(panels, [f"A: {change.a.outcome}{place}", f"B: {change.b.outcome}"], 2))


def _card(picture: Picture, read: Callable[[str], np.ndarray], seen: str) -> Card:
    label, detection = picture.label, picture.detection
    detail = [f"Labelled {label.name}, {_size(label)}."] if label else []
    if detection:
        detail.append(f"{seen} {detection.name}, score {detection.score:.2g}, {_size(detection)}.")
    try:
        jpeg = _draw(picture, read(picture.path))
    except (UserError, OSError):
        jpeg = ""
    text = " ".join(detail if detection else [*detail, "Nothing detected."])
    return Card(jpeg, picture.finding.capitalize(), text, f"{picture.split}: {picture.name}")


def _draw(picture: Picture, pixels: np.ndarray) -> str:
    subjects = [(mark, c) for mark, c in ((picture.label, _LABEL), (picture.detection, _DETECTION)) if mark]
    corners = np.array([mark.corners for mark, _ in subjects]).reshape(-1, 2)
    start, sides = _crop(corners, pixels, _LEAST_CROP)
    (x0, y0), (x1, y1) = start, start + sides
    in_view = [
        m
        for m in picture.neighbours
        if (start < m.corners[2:]).all() and (m.corners[:2] < start + sides).all()
    ]
    marks = [(mark, _NEIGHBOUR) for mark in in_view] + subjects
    boxes = np.array([mark.corners for mark, _ in marks]) - np.tile(start, 2)
    # The caption names the boxes: tags would hide a small defect.
    view = pixels[y0:y1, x0:x1]
    if picture.heat:
        view = with_heat(
            view, np.array(picture.heat), np.divide([x0, y0, x1, y1], pixels.shape[1::-1] * 2).tolist()
        )
    drawn = draw_boxes(view, boxes, [""] * len(marks), [c for _, c in marks], _SIDE)
    return base64.b64encode(_jpeg(drawn)).decode()


def _crop(points: np.ndarray, pixels: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
    """The corner and the sides of a view around N×2 `points`."""
    low, high, extent = points.min(0), points.max(0), np.array(pixels.shape[1::-1])
    sides = np.minimum(extent, int(max(least, _CONTEXT * (high - low).max())))
    return ((low + high - sides) / 2).clip(0, extent - sides).astype(int), sides


def _jpeg(picture: Image.Image) -> bytes:
    stream = io.BytesIO()
    picture.save(stream, "JPEG", quality=85, subsampling=0)
    return stream.getvalue()


def _size(mark: Mark) -> str:
    """Each picture has a scale of its own, so the caption tells the size."""
    x0, y0, x1, y1 = mark.corners
    return f"{x1 - x0:.0f} × {y1 - y0:.0f} px"
