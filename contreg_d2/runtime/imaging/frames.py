"""The frame check: whether an image is fit to be judged, by a summary of the training images.

A network finds nothing in a black, blurred or half-lost frame, so without this check such a part would pass.
It rests on measures of exposure, focus, colour and wholeness, which a defect hardly moves.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from .decoding import Levels, read_header, row_bands
from .images import DEFAULT_MAX_PIXELS, read_image

_LEAST_SIDE = 16  # pixels: a smaller image cannot be measured
_UNKNOWN = 1.0  # the sharpness and grain of an image with too little structure to tell
_EDGES = ("at the top", "at the bottom", "on the left", "on the right", "inside")
_LEVEL_NOISE = 4
_HARD_EDGES = 1 / 7  # the sharpness of an image that holds nothing but steps
_SAMPLES = 128  # along each side, at least
_REGIONS = 3  # along each side
_REACH = 8
_ROUNDING = 1 / 3  # what rounding to 8 bits adds to a squared difference, over both axes
_LEAST_STRUCTURE = 0.15  # as a share of the noise: with less, a region says nothing about focus
_MEASURED_IMAGES = (20, 1000)  # at least and at most, and between them as many as hold _MEASURED_PIXELS
_MEASURED_PIXELS = 300_000_000
_MARGIN = 0.7  # a measure may fall to this share of the lowest in training
_LOWEST_SHARE = 0.8
_SIZE_FACTOR = 2.5
_NEARLY_BLACK = 16
_BLANK_MARGIN, _BAND_MARGIN = 0.4, 0.15
_FLAT_BACKGROUND = 0.8
_SHARP_EDGES = 0.945 * _HARD_EDGES  # crisp defects all over an image bring its sharpness down to theirs
_BLURRED, _SOFT = 0.048, 0.085  # the sharpness that no blur goes below, and that a few pixels of it give
_CUT_LINES = 1.5  # a single line hides nothing
_CAST_MARGIN, _CAST_NOISE = 0.15, 0.015


@dataclass(frozen=True)
class Quality:
    """The measures of one image. Levels are from 0 to 255.

    V(k) is the mean squared difference between pixels k apart, in one of 3 × 3 regions. Sensor noise adds the
    same to each V(k), so it cancels in their differences.

    Attributes:
        shadows, highlights: the lower and upper quartile of the levels. In a black-and-white image, where
            quartiles would jump with the share of white, they are black and white.
        sharpness: (V(2) − V(1)) / (V(8) − V(1)), in the sharper regions. Blur drives it down to 0.048.
        grain: V(1) / V(8), likewise. It counts noise as detail.
        detail: √V(2), in the third plainest region and in the richest. The plainest may be background.
        texture: √(V(8) − V(1)), likewise.
        blank_share: the share of pixels that equal all their sampled neighbours.
        band_share: the share of the image in the longest run of rows, or columns, that each hold one value.
        cuts: for each of `_EDGES`, the share of lines there that hold one value, right beside lines that
            hold a picture. Data that never arrived looks so. Inside the image, and in the colour of the
            background, only zeros count.
        channels: 1 or 3.
        coloured: the share of pixels whose channels differ.
        cast: red less blue, and green less the mean, as shares of the mean level.
    """

    shadows: float
    highlights: float
    sharpness: float
    grain: float
    detail: tuple[float, float]
    texture: tuple[float, float]
    blank_share: float
    band_share: float
    cuts: tuple[float, ...]
    channels: int
    coloured: float
    cast: tuple[float, float]

    @property
    def signal(self) -> float:
        """About the highest level. It tells a dark surface with bright marks from one that lacks light."""
        return self.highlights + 2 * self.texture[1]


def _measure_quality(pixels: np.ndarray) -> Quality:
    """The measures of an H×W×C uint8 image, from a grid of samples. Both sides must reach `_LEAST_SIDE`."""
    height, width = (side - _REACH for side in pixels.shape[:2])
    # Odd steps, so that the samples do not keep one place in JPEG's blocks.
    down, across = (height // _SAMPLES) | 1, (width // _SAMPLES) | 1

    def grey(y: int, x: int) -> np.ndarray:
        channels = pixels[y : y + height : down, x : x + width : across].transpose(2, 0, 1)
        return channels.astype(np.float32, order="C").mean(0)

    levels = grey(0, 0)
    planes = pixels[::down, ::across].transpose(2, 0, 1).astype(np.uint16, order="C")  # to the edges
    whole = planes.sum(0)
    squares = np.stack([(grey(k, 0) - levels) ** 2 + (grey(0, k) - levels) ** 2 for k in (1, 2, _REACH)])
    rows, columns = (side // _REGIONS for side in levels.shape)
    regions = squares[:, : _REGIONS * rows, : _REGIONS * columns]
    near, middle, far = regions.reshape(3, _REGIONS, rows, _REGIONS, columns).mean((2, 4)).reshape(3, -1)
    telling = far - near > _LEAST_STRUCTURE * near
    detail, texture = np.sort(np.sqrt([middle, (far - near).clip(0)]))
    counts = np.bincount(levels.astype(np.uint8).ravel(), minlength=256)
    shadows, highlights = np.searchsorted(counts.cumsum(), (levels.size / 4, levels.size * 3 / 4))
    sharpness = _upper_quartile((middle - near)[telling] / (far - near)[telling])
    if min(counts[:32].sum(), counts[-32:].sum()) >= 0.002 * levels.size and not counts[64:192].any():
        # Without a grey pixel there is no blur, whatever the samples make of a few edges.
        shadows, highlights, sharpness = 0, 255, max(sharpness, _HARD_EDGES)
    red, green, blue = np.broadcast_to(planes.mean((1, 2)), 3)
    mean = (red + green + blue) / 3
    top, bottom, rows_inside = _cuts(pixels[:, ::across])
    left, right, columns_inside = _cuts(pixels[::down].swapaxes(0, 1))
    return Quality(
        shadows=float(shadows),
        highlights=float(highlights),
        sharpness=sharpness,
        grain=_upper_quartile((near[telling] - _ROUNDING) / far[telling]),
        detail=(float(detail[2]), float(detail[-1])),
        texture=(float(texture[2]), float(texture[-1])),
        blank_share=float(np.mean(~squares.any(0))),
        band_share=max(_longest_run(np.ptp(whole, axis) == 0) for axis in (0, 1)),
        cuts=(top, bottom, left, right, max(rows_inside, columns_inside)),
        channels=len(planes),
        coloured=float(np.mean(np.ptp(planes, 0) > 0)),
        cast=(float((red - blue) / (mean + _LEVEL_NOISE)), float((green - mean) / (mean + _LEVEL_NOISE))),
    )


def _cuts(lines: np.ndarray) -> list[float]:
    """The shares of L×N×C lines that are cut off first, last and between. A channel may be lost alone."""
    shares = np.zeros((lines.shape[2], 3))
    for plane, own in zip(np.ascontiguousarray(lines.transpose(2, 0, 1)), shares, strict=True):
        values = np.where(np.ptp(plane, 1) == 0, plane[:, 0].astype(int), -1)
        for start, stop in pairwise(np.r_[0, np.flatnonzero(np.diff(values)) + 1, len(plane)]):
            place = 0 if start == 0 else 1 if stop == len(plane) else 2
            if values[start] < 0 or (values[start] and (place == 2 or values[start] == np.median(plane))):
                continue
            # Data may end within a line, and JPEG smears the cut over a block. Clipping sets in by degrees.
            beside = plane[max(0, start - _REACH - 1) : stop + _REACH + 1]
            if (np.abs(beside - values[start]) > _LEVEL_NOISE).mean(1).max() > 0.5:
                own[place] += (stop - start) / len(plane)
    return shares.max(0).tolist()


def _upper_quartile(ratios: np.ndarray) -> float:
    """Unknown unless most regions have a say: the few that do may hold nothing but a soft-edged defect."""
    return float(np.sort(ratios)[len(ratios) * 3 // 4]) if 2 * len(ratios) > _REGIONS**2 else _UNKNOWN


def _longest_run(flags: np.ndarray) -> float:
    return float(np.diff(np.flatnonzero(~np.r_[False, flags, False])).max() - 1) / len(flags)


@dataclass(frozen=True)
class FrameSummary:
    """The extremes of the training images. `Quality` defines the measures.

    Attributes:
        images: how many were measured. The fewer, the wider the margins of the check.
        shortest_side: the least width or height, in pixels.
        longer_sides: the least and the greatest of an image's longer side.
        shallow: whether any had 8 bits a sample.
        darkest, sharpness: about the lowest `highlights` and `sharpness`.
        brightest: the highest `shadows`.
        detail, texture: the lowest.
        blank_share, band_share: the highest.
        level: the median of `highlights`.
        signal, coloured: the lowest.
        cuts: the most that each may be, with a margin as wide as it varied.
        casts: the least and the greatest of each part of `cast`. Empty if unknown.
        needs_colour: whether all had three channels, and some had colour in them.
        own_units: whether their values were as their files hold them, and never stretched to 16 bits.
        good_scores: the 10th and 90th percentile of the top scores of good validation images, for the
            station's drift warning. Empty if there were too few.
    """

    images: int
    shortest_side: int
    longer_sides: Sequence[int]
    shallow: bool
    darkest: float = 0.0
    brightest: float = 255.0
    sharpness: float = 0.0
    detail: float = 0.0
    texture: float = 0.0
    blank_share: float = 1.0
    band_share: float = 1.0
    level: float = 0.0
    signal: float = 0.0
    coloured: float = 0.0
    cuts: Sequence[float] = (1.0,) * len(_EDGES)
    casts: Sequence[Sequence[float]] = ()
    needs_colour: bool = False
    own_units: bool = True
    good_scores: Sequence[float] = ()

    def to_json(self) -> dict[str, Any]:
        """The summary in plain values, as checkpoints and ONNX files store it."""
        return asdict(self)


def summarise_frames(
    paths: Sequence[Path], intensity_range: Levels = None, max_pixels: int = DEFAULT_MAX_PIXELS
) -> FrameSummary:
    """The summary of a model's training images: the sizes of all, and the quality of an even sample."""
    headers = {path: read_header(path, max_pixels) for path in sorted(paths)}
    sides = np.sort([(header.width, header.height) for header in headers.values()], axis=1)
    usable = [path for path, (shorter, _) in zip(headers, sides, strict=True) if shorter >= _LEAST_SIDE]
    count = min(len(usable), int(np.clip(_MEASURED_PIXELS / sides.prod(1).mean(), *_MEASURED_IMAGES)))
    # Not every nth: files often repeat a cycle of cameras or exposures.
    sample = np.random.default_rng(0).permutation(len(usable))[:count]
    measured = [_measure_quality(read_image(usable[i], intensity_range, max_pixels)) for i in sample]
    # A few bad frames among them must not widen the limits for good. Many are what this camera gives.
    sound = [quality for quality in measured if quality.detail[1] and not any(_plain_faults(quality))]
    measured = sound if len(sound) >= 0.9 * len(measured) else measured
    # On a surface with nothing but noise, sharpness would be that of the defects. `detail` shows blur there.
    textured = 2 * sum(quality.sharpness == _UNKNOWN for quality in measured) < len(measured)

    def extreme(pick: Callable[[Any], float], measure: Callable[[Quality], float]) -> float:
        return round(pick([measure(quality) for quality in measured]), 4)

    limits: Any = measured and {
        "darkest": extreme(_nearly_lowest, lambda q: q.highlights),
        "brightest": extreme(max, lambda q: q.shadows),
        "sharpness": extreme(_nearly_lowest, lambda q: q.sharpness) if textured else 0.0,
        "detail": extreme(min, lambda q: q.detail[0]),
        "texture": extreme(min, lambda q: q.texture[0]),
        "blank_share": extreme(max, lambda q: q.blank_share),
        "band_share": extreme(max, lambda q: q.band_share),
        "level": extreme(statistics.median, lambda q: q.highlights),
        "signal": extreme(min, lambda q: q.signal),
        "coloured": extreme(min, lambda q: q.coloured),
        "cuts": [_widened(shares) for shares in zip(*(q.cuts for q in measured), strict=True)],
        "casts": np.quantile([q.cast for q in measured], (0, 1), axis=0).T.round(4).tolist(),
        "needs_colour": all(q.channels == 3 for q in measured) and any(q.coloured for q in measured),
    }
    return FrameSummary(
        images=len(measured),
        shortest_side=int(sides.min()),
        longer_sides=[int(sides[:, 1].min()), int(sides.max())],
        shallow=not all(header.deep for header in headers.values()),
        **(limits or {}),
    )


def check_frame(pixels: np.ndarray, summary: FrameSummary | None, tile: int = 0) -> str:
    """Why an image cannot be judged, or "" if it can.

    Args:
        pixels: H×W×C uint8.
        summary: of the training images. Without one, only what is wrong for any camera is found.
        tile: for a tiled model, which takes images of any extent, the side of its training tiles; else 0.
    """
    height, width = pixels.shape[:2]
    shorter, longer = sorted((height, width))
    if summary is None:
        if shorter < _LEAST_SIDE:
            return f"too small: {width} × {height} px"
        found = _measure_quality(pixels)
        if found.highlights - found.shadows <= _LEVEL_NOISE and _is_blank(pixels, found.shadows):
            return f"blank: its pixels are all about {found.shadows:g} of 255"
        return next(_plain_faults(found), "")
    least, most = summary.longer_sides
    too_small = shorter * _SIZE_FACTOR < min(summary.shortest_side, tile or np.inf)
    if too_small or not (tile or least / _SIZE_FACTOR <= longer <= most * _SIZE_FACTOR):
        usual = f"{least} px" if least == most else f"{least} to {most} px"
        return (
            f"wrong size: {width} × {height} px, but training images were {usual} long "
            f"and at least {summary.shortest_side} px across"
        )
    if shorter < _LEAST_SIDE:
        return "" if summary.shortest_side < _LEAST_SIDE else f"too small: {width} × {height} px"
    found = _measure_quality(pixels)
    faults = (_faults(found, summary), _lost_lines(found, summary, height, width), _colours(found, summary))
    return next(chain(*faults), "")


def _nearly_lowest(values: list[float]) -> float:
    """The first percentile, so that one odd image does not blunt the check, but low enough that it passes."""
    return min(float(np.percentile(values, 1, method="lower")), min(values) / _LOWEST_SHARE)


def _widened(shares: Sequence[float]) -> float:
    """A border that never changes gets no margin, so that lines lost next to it are noticed."""
    most = sorted(shares)[-1 - len(shares) // 200]  # the rarest may be partly lost themselves
    return 2 * most - min(shares)


def _is_blank(pixels: np.ndarray, level: float) -> bool:
    """Whether nothing but a few hot pixels stands out from `level`. Black and white may be noisy."""
    reach = _LEVEL_NOISE if _NEARLY_BLACK < level < 255 - _NEARLY_BLACK else _NEARLY_BLACK
    bands = (pixels[rows] for rows in row_bands(*pixels.shape[:2]))
    low, high = max(0, int(level) - reach), min(255, int(level) + reach)
    outliers = sum(int(np.count_nonzero((band < low) | (band > high))) for band in bands)
    return outliers <= pixels.size // 100_000


def _plain_faults(found: Quality) -> Iterator[str]:
    # If the rest is flat too, it is a drawing or a thresholded image, not a lost part of a photograph.
    if found.band_share >= 0.4 and found.blank_share < (1 + found.band_share) / 2:
        yield f"partly lost: a band of {found.band_share:.0%} of the image is blank"
    if found.sharpness < _SOFT and found.grain < 0.03:
        yield f"out of focus: sharpness {found.sharpness:.3f}"


def _faults(found: Quality, usual: FrameSummary) -> Iterator[str]:
    margin = _MARGIN ** (1 + min(1, 10 / max(1, usual.images)))
    if found.highlights < margin * usual.darkest - _LEVEL_NOISE:
        yield f"too dark: highlights at {found.highlights:g}, in training from about {usual.darkest:g}"
    # Where exposure varied widely, the margin above would reach down to black.
    close_margin = 0.95 ** (1 + 300 / max(1, usual.images))
    if found.highlights < usual.level / 2 - _LEVEL_NOISE and found.signal < close_margin * usual.signal:
        yield f"too dark: highlights at {found.highlights:g}, and fainter than any training image"
    ceiling = min(usual.brightest / margin, 255 - margin**2 * (255 - usual.brightest))
    if found.shadows > ceiling + _LEVEL_NOISE:
        yield f"too bright: shadows at {found.shadows:g}, in training at {usual.brightest:g} or less"
    # Where the background itself is flat, a part with no defect is all blank, and rightly so.
    textured = usual.blank_share < _FLAT_BACKGROUND
    if textured and 1 > found.band_share > usual.band_share + _BAND_MARGIN:
        yield f"partly lost: a band of {found.band_share:.0%} of the image is blank"
    if textured and found.blank_share > min(usual.blank_share + _BLANK_MARGIN, 0.95):
        yield f"blank or clipped: {found.blank_share:.0%} is flat, in training up to {usual.blank_share:.0%}"
    sharpness = min(margin * usual.sharpness, _SHARP_EDGES)
    if usual.sharpness > _BLURRED:  # for a soft camera, that limit would lie below the worst blur
        sharpness = max(sharpness, min(_BLURRED + margin * (usual.sharpness - _BLURRED), _SOFT))
    if found.sharpness < sharpness:
        yield f"out of focus: sharpness {found.sharpness:.3f}, in training from about {usual.sharpness:.3f}"
    if found.detail[1] < margin**2 * usual.detail or found.texture[1] < margin**2 * usual.texture:
        yield "blank or out of focus: it has far less texture than any training image"


def _lost_lines(found: Quality, usual: FrameSummary, height: int, width: int) -> Iterator[str]:
    if usual.blank_share >= _FLAT_BACKGROUND and usual.brightest < _NEARLY_BLACK:
        return  # zeros look like the background
    sides = (height, height, width, width, max(height, width))
    for edge, share, limit, side in zip(_EDGES, found.cuts, usual.cuts, sides, strict=True):
        if (share - limit) * side > _CUT_LINES:
            yield f"partly lost: {share:.1%} of the image, {edge}, is blank"


def _colours(found: Quality, usual: FrameSummary) -> Iterator[str]:
    if not found.coloured and (usual.coloured >= 0.5 or (usual.needs_colour and found.channels == 1)):
        yield "wrong colour: it is grey, but the training images had colour"
    if not usual.casts:
        return
    # On nearly grey metal a swap moves the tint less than a new lamp may, but to the other side of grey.
    low, high = usual.casts[0]
    least = low if low > 0 else min(high, 0)
    if abs(least) > _CAST_NOISE and found.cast[0] / least < -0.5:
        yield "wrong colour: red and blue seem swapped; give the channels as RGB, not BGR"
    for value, (low, high) in zip(found.cast, usual.casts, strict=True):
        if abs(value - (low + high) / 2) > high - low + _CAST_MARGIN:
            yield "wrong colour: its tint is far from that of any training image"
