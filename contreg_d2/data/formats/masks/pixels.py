"""A mask file to the value of each pixel: 0 for good surface, else a grey level, an index or a colour."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from PIL import PngImagePlugin
from scipy import ndimage

from contreg_d2.data.findings import Malformed
from contreg_d2.data.formats.shapes import NOISE, above_half
from contreg_d2.runtime.imaging.decoding import BadImage, decode

COLOURED = 1 << 24  # added to 0xRRGGBB, to tell a colour from a grey level
WHITE = 255
LARGEST_INDEX = 31  # a mask with no higher value holds class numbers, or is very faint
_LOSSY = re.compile(rb"\xff\xd8\xff|RIFF....WEBPVP8 ", re.DOTALL)


@dataclass(frozen=True)
class Mask:
    """A decoded mask.

    Attributes:
        values: H×W int32. A soft mask is already cut at its level.
        soft: whether its edges faded, so that its values are only approximate.
        indices: the palette index of each value, if the file has a palette.
        peak: the greatest difference from good surface, before any cut.
    """

    values: np.ndarray
    soft: bool = False
    indices: dict[int, int] = field(default_factory=dict)
    peak: int = 0


def edge_colour(path: Path, max_pixels: int) -> tuple[int, ...] | None:
    """The grey level or RGB colour that nine tenths of a mask's border have, if there is one."""
    pixels, _ = _decoded(path, max_pixels)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    colours, counts = np.unique(border, axis=0, return_counts=True)
    return tuple(colours[counts.argmax()].tolist()) if counts.max() >= 0.9 * len(border) else None


def read_mask(path: Path, background: tuple[int, ...], max_pixels: int, exact: bool) -> Mask:
    """Decode a mask whose good surface has the grey level or RGB colour `background`.

    Args:
        exact: whether class numbers are taken as they are, even if they look interpolated.
    """
    pixels, indices = _decoded(path, max_pixels)
    strength = np.abs(pixels.astype(np.int16) - np.array(background, np.int16)).max(2)
    peak = int(strength.max())
    if not peak:
        return Mask(np.zeros(strength.shape, np.int32))
    lossy = bool(_LOSSY.match(_head(path)))
    if lossy and peak <= LARGEST_INDEX:
        raise Malformed(
            "holds small class numbers, which JPEG and lossy WebP garble; export the masks as PNG"
        )
    soft = lossy or ((peak > LARGEST_INDEX or not exact) and _fades(strength))
    plain = (strength[:, 1:] <= NOISE) | (strength[:, 1:] == strength[:, :-1])
    if (plain.size and plain.mean() < 0.5 and soft) or (soft and strength.min() > NOISE):
        raise Malformed("is named like a mask, but looks like a photograph; move it out of the data set")
    inside = above_half(strength) if soft else strength > 0
    # Wider than a JPEG's blocks of grey or of colour, which compression alone may leave flat.
    side = (9 if pixels.shape[2] == 1 else 17) if lossy else 7
    if soft and (level := _faint_plateau(np.where(inside, 0, strength), side)):
        raise Malformed(
            f"has an area of the value {level} that is lost beside bright, soft edges, as when class numbers "
            "go through JPEG or interpolation; save it as PNG with sharp edges"
        )
    values = np.zeros(strength.shape, np.int32)
    values[inside] = _packed(pixels[inside])
    if soft:
        _flatten(values, pixels)
    return Mask(values, soft, indices, peak)


def snapped(value: int) -> int:
    """A value as a soft mask shows it: any grey is white, and a colour is the nearest pure one."""
    if value < COLOURED:
        return WHITE
    return _pure(np.array([value >> 16 & 255, value >> 8 & 255, value & 255]))


def _pure(colour: np.ndarray) -> int:
    steps = np.rint(2.0 * colour / max(1, colour.max())).astype(int)
    return WHITE if steps.min() == steps.max() else int(_packed(np.array([0, 128, 255])[steps][None])[0])


def _flatten(values: np.ndarray, pixels: np.ndarray) -> None:
    """Give each region of a soft mask one value."""
    if pixels.shape[2] == 1:
        values[values > 0] = WHITE
        return
    regions, _ = ndimage.label(values, np.ones((3, 3)))
    for number, window in enumerate(ndimage.find_objects(regions), 1):
        own = regions[window] == number
        values[window][own] = _pure(np.median(pixels[window][own], axis=0))


def _packed(pixels: np.ndarray) -> np.ndarray:
    """N×1 or N×3 pixels as N values above 0."""
    channels = pixels.astype(np.int32).T
    values = channels[0]
    if len(channels) == 3:
        colours = COLOURED | channels[0] << 16 | channels[1] << 8 | channels[2]
        values = np.where((channels == values).all(0), values, colours)
    return np.where(values == 0, COLOURED, values)  # black, on another background


def _fades(strength: np.ndarray) -> bool:
    """Whether edges climb through the levels between, as after blurring or interpolation, and do not jump."""
    peak, around = strength.max(), np.ones((3, 3), np.uint8)
    between = (strength > 0) & (strength < peak)
    if not between.any():
        return False
    highest = cv2.dilate(strength, around)
    foot = (strength < highest) & (highest > 1)  # the step from 0 to 1 has no level between
    sloped = (between & foot & (cv2.erode(strength, around) < strength)).sum()
    if sloped > foot.sum() / 4 or (peak > LARGEST_INDEX and sloped > between.sum() / 2):
        return True
    # Enlarging makes terraces: a 2 then meets no 0, but lies in a band of 1s that follows its edge.
    _, patches = cv2.connectedComponents((strength > 0).view(np.uint8))
    terraced = np.isin(patches, patches[strength > 1]).view(np.uint8)
    shore = (cv2.dilate(terraced, around) > terraced).sum()
    jumps, step = (foot & (strength == 0)).sum(), (highest - strength)[foot].mean()
    return bool(jumps < foot.sum() / 10 and shore < 2 * foot.sum() and step < 2)


def _faint_plateau(strength: np.ndarray, side: int) -> int:
    """The level of a flat square of `side` pixels that is above the ground but faint, or 0."""
    square = np.ones((side, side), np.uint8)
    flat = strength[cv2.erode(strength, square) == cv2.dilate(strength, square)]
    faint = flat[(flat > flat.min(initial=WHITE)) & (flat <= LARGEST_INDEX)]
    return int(faint.max(initial=0))


def _head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(16)


def _decoded(path: Path, max_pixels: int) -> tuple[np.ndarray, dict[int, int]]:
    """H×W×1 or H×W×3 uint8 pixels, and the palette index of each value."""
    try:
        pixels = decode(path, max_pixels)
    except BadImage as error:
        raise Malformed(error.cause) from error
    if pixels.dtype != np.uint8:
        levels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0).clip(0)
        top = float(levels.max())
        if top > WHITE and levels[levels < top].max(initial=0) <= LARGEST_INDEX:  # class numbers, and a void
            return levels.clip(0, WHITE).astype(np.uint8), {}
        rescaled = top > WHITE or (pixels.dtype.kind == "f" and 0 < top <= 1)
        return np.ceil(levels / top * WHITE if rescaled else levels).astype(np.uint8), {}
    if not _head(path).startswith(b"\x89PNG"):
        return pixels, {}
    # Photographs lose their palette and alpha in `decode`. A mask may have nothing else.
    with PngImagePlugin.PngImageFile(path) as image:
        if image.size != pixels.shape[1::-1]:
            return pixels, {}
        if image.mode == "P":
            numbers = np.asarray(image)
            used, first = np.unique(numbers, return_index=True)
            values = _packed(pixels.reshape(-1, pixels.shape[2])[first]).tolist()
            if len(set(values)) < len(values):
                return numbers[:, :, None], {}
            return pixels, dict(zip(values, used.tolist(), strict=True))
        if image.mode in ("RGBA", "LA") and np.ptp(alpha := np.asarray(image.getchannel("A"))[:, :, None]):
            painted = (pixels * (alpha / np.float32(alpha.max()))).astype(np.uint8)
            return (painted if painted.any() else alpha), {}
    return pixels, {}
