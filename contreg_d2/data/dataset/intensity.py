"""The one window through which a data set's deep images become 8-bit."""

import numpy as np

from contreg_d2.data.records import ImageRecord
from contreg_d2.runtime.imaging.decoding import decode, read_header
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS, own_range, with_width

_MEASURED_IMAGES = 64


def measure_intensity_range(
    records: list[ImageRecord], max_pixels: int = DEFAULT_MAX_PIXELS
) -> tuple[float, float] | None:
    """One window that spans the images deeper than 8 bits, or None if there are none."""
    deep = sorted(record.path for record in records if read_header(record.path, max_pixels).deep)
    if not deep:
        return None
    chosen = np.linspace(0, len(deep) - 1, min(len(deep), _MEASURED_IMAGES)).round().astype(int)
    lows, highs = zip(*(own_range(decode(deep[index], max_pixels)) for index in chosen), strict=True)
    return with_width(min(lows), max(highs))
