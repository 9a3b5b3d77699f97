"""The picture of a judged image: its defects, and its verdict in words and colour."""

import numpy as np
from PIL import Image

from .acceptance import Outcome, Verdict
from .drawing import class_colour, draw_boxes, stamp
from .resizing import resize

_SIDES = (512, 2048)  # a picture's longer side, at least and at most
_COLOURS = {
    Outcome.PASS: (0, 130, 60),
    Outcome.REVIEW: (255, 190, 0),
    Outcome.FAIL: (200, 20, 20),
    Outcome.UNREADABLE: (110, 50, 170),
}


class Preview:
    """An H×W×C uint8 image, shrunk so that a batch of large ones need not stay in memory for its pictures."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = resize(pixels, min(1, _SIDES[1] / max(pixels.shape[:2])))
        self._zoom = np.tile(np.divide(self._pixels.shape[:2], pixels.shape[:2])[::-1], 2)

    def draw(self, verdict: Verdict) -> Image.Image:
        """The picture. The boxes of the review band carry a question mark."""
        defects, doubts = verdict.defects, verdict.doubts
        tags = [
            f"{name}{mark} {score:.2f}"
            for found, mark in ((defects, ""), (doubts, "?"))
            for name, score in zip(found.names, found.scores, strict=True)
        ]
        boxes = np.vstack([defects.boxes, doubts.boxes]) * self._zoom
        colours = [class_colour(label) for label in (*defects.labels, *doubts.labels)]
        longer = max(self._pixels.shape[:2])
        picture = draw_boxes(self._pixels, boxes, tags, colours, max(_SIDES[0], longer))
        text = verdict.outcome.upper() + (f": {verdict.reason}" if verdict.reason else "")
        stamp(picture, text, _COLOURS[verdict.outcome], boxes * max(picture.size) / longer)
        return picture
