"""Images as the network gets them: upright, 8-bit, grey or RGB, and resized."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from contreg_d2.errors import UserError

from .decoding import Levels, decode, row_bands

DEFAULT_MAX_PIXELS = 250_000_000
_PNM = (".pbm", ".pgm", ".pnm", ".ppm")
IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp", *_PNM)
_UNDECODABLE = ".arw .avif .cr2 .cr3 .dcm .dib .dng .exr .fits .hdr .heic .heif .j2c .j2k .jp2 .jpe .jpf .jpx"
_UNDECODABLE += " .jxl .nef .pam .pcx .pfm .psd .raw .tga"
ANY_IMAGE_SUFFIXES = (*IMAGE_SUFFIXES, *_UNDECODABLE.split())

_OUTLIER_SHARE = 1e-4  # of an image's values at each end: dead and hot pixels
_MEASURED_PIXELS = 2_000_000
_ONE = 2048  # OpenCV's bilinear weights are multiples of 1 / 2048
_AVERAGED_AT_ONCE = 8
_ENLARGED_AT_ONCE = 32  # rows, so that the temporary arrays stay in the cache


def read_image(
    path: Path, intensity_range: Levels = None, max_pixels: int = DEFAULT_MAX_PIXELS, page: int = 0
) -> np.ndarray:
    """A uint8 array, H×W×1 for grey or H×W×3 for RGB, upright by its EXIF tag. See `to_uint8`."""
    return to_uint8(decode(path, max_pixels, window=intensity_range, page=page), intensity_range)


def to_uint8(array: np.ndarray, intensity_range: Levels = None) -> np.ndarray:
    """Turn H×W or H×W×{1,3,4} pixels into contiguous uint8 H×W×1 or H×W×3. Alpha is ignored.

    8-bit values stay as they are. Deeper ones are mapped linearly, `intensity_range` to 0..255, and
    clipped. Without a range, whole numbers from 0 to 255 stay too, and for others the image's own range is
    measured. NaN becomes 0.
    """
    shaped = array.ndim in (2, 3) and array.shape[2:] in ((), (1,), (3,), (4,))
    if not (shaped and array.size and array.dtype.kind in "uif"):
        raise UserError(
            f"an image must be an H×W or H×W×1, 3 or 4 array of numbers, not {array.dtype} {array.shape}"
        )
    array = np.atleast_3d(array)[:, :, :3]
    if array.dtype == np.uint8 or (intensity_range is None and holds_8_bits(array)):
        return np.ascontiguousarray(array, np.uint8)
    low, high = intensity_range or with_width(*own_range(array))
    if not low < high:
        raise UserError(f"an intensity range must run from low to high, not from {low} to {high}")
    result = np.empty(array.shape, np.uint8)
    for rows in row_bands(*array.shape[:2]):
        band = array[rows].astype(np.promote_types(array.dtype, np.float32))
        band -= low
        band *= 255 / (high - low)
        result[rows] = np.rint(np.fmin(np.fmax(band, 0, out=band), 255, out=band), out=band)
    return result


def holds_8_bits(array: np.ndarray) -> bool:
    """Whether all values are whole numbers from 0 to 255, whatever their type."""
    if array.dtype == np.uint8:
        return True
    bands = (array[rows] for rows in row_bands(*array.shape[:2]))
    return all(np.array_equal(band, band.clip(0, 255).round()) for band in bands)


def own_range(array: np.ndarray) -> tuple[float, float]:
    """The least and greatest value of an image, without its dead and hot pixels."""
    step = int(np.ceil(np.sqrt(array.shape[0] * array.shape[1] / _MEASURED_PIXELS)))
    sample = array[::step, ::step]
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return 0.0, 0.0
    low = np.quantile(sample, _OUTLIER_SHARE, method="higher")
    high = np.quantile(sample, 1 - _OUTLIER_SHARE, method="lower")
    if low >= high:  # a flat surface: the outliers are all there is to see
        finite = np.isfinite(array)
        low, high = array.min(where=finite, initial=low), array.max(where=finite, initial=high)
    return float(low), float(high)


def with_width(low: float, high: float) -> tuple[float, float]:
    """The range, widened if it is a single value."""
    return low, high if high > low else low + max(1.0, abs(low))


def resize(pixels: np.ndarray, scale: float) -> np.ndarray:
    """An H×W×C uint8 image, `scale` times as large: shrunk by area averaging, or enlarged bilinearly."""
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    if (height, width) == pixels.shape[:2]:
        return pixels
    return _shrink(pixels, height, width) if scale < 1 else _enlarge(pixels, height, width)


def _shrink(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    old_height, old_width, channels = pixels.shape
    rows = np.empty((height, old_width * channels), np.float32)
    for new, old, weights in _averages(old_height, height, 1):
        np.matmul(weights, pixels[old].astype(np.float32).reshape(-1, rows.shape[1]), out=rows[new])
    means = np.empty((height, width * channels), np.float32)
    for new, old, weights in _averages(old_width, width, channels):
        np.matmul(rows[:, old], weights.T, out=means[:, new])
    halved = (old_height, old_width) == (2 * height, 2 * width)  # only then does OpenCV round halves up
    return (means + 0.5 if halved else np.rint(means, out=means)).astype(np.uint8).reshape(height, width, -1)


@lru_cache(maxsize=8)
def _averages(length: int, count: int, channels: int) -> list[tuple[slice, slice, np.ndarray]]:
    """Blocks (new values, old values, weights) of the matrix that averages `length` pixels into `count`."""
    step, blocks = length / count, []
    for first in range(0, count, _AVERAGED_AT_ONCE):
        last = min(first + _AVERAGED_AT_ONCE, count)
        edges = np.arange(first, last + 1)[:, None] * step
        start, stop = int(edges[0, 0]), min(length, int(np.ceil(edges[-1, 0])))
        shares = np.diff((edges - np.arange(start, stop)).clip(0, 1), axis=0) / step
        weights = (shares[:, None, :, None] * np.eye(channels)[:, None]).astype(np.float32)
        new, old = slice(first * channels, last * channels), slice(start * channels, stop * channels)
        blocks.append((new, old, weights.reshape((last - first) * channels, -1)))
    return blocks


def _enlarge(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    left, right, across = _neighbours(pixels.shape[1], width)
    above, below, down = _neighbours(pixels.shape[0], height)
    planes = np.empty((pixels.shape[2], height, width), np.uint8)
    for first in range(0, height, _ENLARGED_AT_ONCE):
        new = slice(first, first + _ENLARGED_AT_ONCE)
        top, share = above[first], down[new, None]
        old = pixels[top : below[new][-1] + 1].transpose(2, 0, 1).astype(np.int32, order="C")
        wide = (old.take(left, 2) * (_ONE - across) + old.take(right, 2) * across) >> 4
        upper, lower = wide.take(above[new] - top, 1), wide.take(below[new] - top, 1)
        planes[:, new] = ((upper * (_ONE - share) >> 16) + (lower * share >> 16) + 2) >> 2
    return planes.transpose(1, 2, 0)


def _neighbours(length: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new pixel, the old ones on either side of its centre, and the weight of the second."""
    centres = ((np.arange(count) + 0.5) * (length / count) - 0.5).astype(np.float32)
    before = np.floor(centres)
    share = np.rint((centres - before) * _ONE).astype(np.int32)
    return before.astype(int).clip(0, length - 1), (before.astype(int) + 1).clip(0, length - 1), share
