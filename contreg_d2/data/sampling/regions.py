"""The defects' own pixels, from their polygons."""

import cv2
import numpy as np

from contreg_d2.data.records import ImageRecord

_FRACTION_BITS = 4


def draw_regions(
    record: ImageRecord, scale: np.ndarray, offset: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """H×W bool for a view of `shape` in which the image's point (x, y) lies at (x, y) · `scale` + `offset`.

    A box without an outline counts whole.
    """
    mask = np.zeros(shape, np.uint8)
    for box, outline in zip(record.boxes, record.outlines or [[]] * len(record.boxes), strict=True):
        for polygon in outline or [box[[[0, 1], [2, 1], [2, 3], [0, 3]]]]:
            # OpenCV counts from the centres of pixels. One at a time, since it leaves overlaps empty.
            points = ((polygon * scale + offset - 0.5) * 2**_FRACTION_BITS).round().astype(np.int32)
            cv2.fillPoly(mask, [points], 1, shift=_FRACTION_BITS)
    return mask.astype(bool)
