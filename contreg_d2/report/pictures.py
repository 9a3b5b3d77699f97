"""Pictures of the worst misses, the worst false alarms and the most suspect labels."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.evaluation.examples import Mark
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runs.scores import Picture, read_gallery
from contreg_d2.runtime.drawing import draw_boxes
from contreg_d2.runtime.images import read_image

_SIDE = 300  # pixels on the page
_LEAST_CROP = 48  # pixels of the image
_CONTEXT = 3  # a crop's side, in sides of what it is about
_LABEL, _DETECTION, _NEIGHBOUR = (240, 228, 66), (255, 90, 54), (86, 180, 233)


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
    low, high, extent = corners.min(0), corners.max(0), np.array(pixels.shape[1::-1])
    sides = np.minimum(extent, int(max(_LEAST_CROP, _CONTEXT * (high - low).max())))
    start = ((low + high - sides) / 2).clip(0, extent - sides).astype(int)
    (x0, y0), (x1, y1) = start, start + sides
    in_view = [
        m
        for m in picture.neighbours
        if (start < m.corners[2:]).all() and (m.corners[:2] < start + sides).all()
    ]
    marks = [(mark, _NEIGHBOUR) for mark in in_view] + subjects
    boxes = np.array([mark.corners for mark, _ in marks]) - np.tile(start, 2)
    # The caption names the boxes: tags would hide a small defect.
    drawn = draw_boxes(pixels[y0:y1, x0:x1], boxes, [""] * len(marks), [c for _, c in marks], _SIDE)
    stream = io.BytesIO()
    drawn.save(stream, "JPEG", quality=85, subsampling=0)
    return base64.b64encode(stream.getvalue()).decode()


def _size(mark: Mark) -> str:
    """Each picture has a scale of its own, so the caption tells the size."""
    x0, y0, x1, y1 = mark.corners
    return f"{x1 - x0:.0f} × {y1 - y0:.0f} px"
