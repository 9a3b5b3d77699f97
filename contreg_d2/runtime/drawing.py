"""Pictures of boxes and outlines on images, and of a judged image with its verdict."""

import colorsys
import importlib.util
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .acceptance import Outcome, Verdict
from .detections import box_overlaps
from .imaging.images import resize
from .limits import Limits

Colour = tuple[int, int, int]

FONT_FILES = ("DejaVuSans.ttf", "LICENSE_DEJAVU")
_SMALLEST_OUTLINE = 10  # pixels across, so that a speck on a line-scan image can be found
_PAPER = (255, 255, 255)
_ZONE, _IGNORED_ZONE = (0, 110, 255), (255, 0, 255)
_GAP = 8
_CAPTION_SIZE = 13
# Fonts that systems ship for scripts which DejaVu lacks. Pillow looks them up by file name.
_SYSTEM_FONTS = ("NotoSansCJK-Regular.ttc", "NanumGothic.ttf", "Arial Unicode.ttf", "malgun.ttf", "msyh.ttc")
_SAME_PLACE = 0.3  # an IoU
_SIDES = (512, 2048)  # a picture's longer side, at least and at most
_MOST_DOUBTS = 3  # a low review band holds dozens, which would hide the image
_HOT, _TINT = (255, 60, 0), ((0.5, 1, 3), (0, 60, 100))  # heats, and how opaque each is, of 255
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

    def draw(self, verdict: Verdict, limits: Limits | None = None) -> Image.Image:
        """The picture, with the zones of `limits`. The best doubts carry a question mark."""
        defects, doubts = verdict.defects, verdict.doubts[np.argsort(-verdict.doubts.scores, kind="stable")]
        # One for each place, and none where a defect is drawn.
        boxes = np.vstack([defects.boxes, doubts.boxes])
        covered = np.tril(box_overlaps(doubts.boxes, boxes) > _SAME_PLACE, len(defects) - 1).any(1)
        doubts = doubts[~covered][:_MOST_DOUBTS]
        tags = [
            f"{name}{mark} {score:.2f}" + (f", {sizes['length_mm']:.3g} mm" if sizes else "")
            for found, mark in ((defects, ""), (doubts, "?"))
            for name, score, sizes in zip(found.names, found.scores, found.size_entries(), strict=True)
        ]
        boxes = np.vstack([defects.boxes, doubts.boxes]) * self._zoom
        colours = [class_colour(label) for label in (*defects.labels, *doubts.labels)]
        shapes = [*zip([*(defects.masks or ()), *(doubts.masks or ())], colours, strict=False)]
        if limits and not verdict.reason:
            shades = [_IGNORED_ZONE if zone.ignore else _ZONE for zone in limits.zones]
            shapes[:0] = zip(limits.zone_masks, shades, strict=True)
        rings = [(ring * self._zoom[:2], colour) for mask, colour in shapes for ring in mask.polygons()]
        longer = max(self._pixels.shape[:2])
        pixels = self._pixels if verdict.heat is None else with_heat(self._pixels, verdict.heat)
        picture = draw_boxes(pixels, boxes, tags, colours, max(_SIDES[0], longer), rings)
        reason = verdict.reason
        if verdict.outcome is Outcome.REVIEW and len(doubts) < len(verdict.doubts):
            reason = f"the best {len(doubts)} of {len(verdict.doubts)} doubts"
        elif verdict.outcome is Outcome.REVIEW and not len(doubts):
            reason = reason or "this rule passes no part"
        text = verdict.outcome.upper() + (f": {reason}" if reason else "")
        _stamp(picture, text, _COLOURS[verdict.outcome], boxes * max(picture.size) / longer)
        return picture


def with_heat(pixels: np.ndarray, heat: np.ndarray, part: Sequence[float] = (0, 0, 1, 1)) -> np.ndarray:
    """An H×W×C uint8 image, tinted where `Verdict.heat` is high. It is `part` of the whole, in shares."""
    height, width = pixels.shape[:2]
    x0, y0, x1, y1 = np.multiply(part, heat.shape[::-1] * 2).tolist()
    strengths = Image.fromarray(np.interp(heat, *_TINT).astype(np.uint8))
    strengths = strengths.resize((width, height), Image.Resampling.BILINEAR, (x0, y0, x1, y1))
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0]).convert("RGB")
    picture.paste(_HOT, mask=strengths)
    return np.asarray(picture)


def font_folder() -> Path:
    """Where `FONT_FILES` lie: beside this file in a bundle, and otherwise in matplotlib."""
    if Path(__file__).with_name(FONT_FILES[0]).exists():
        return Path(__file__).parent
    matplotlib = importlib.util.find_spec("matplotlib")  # not imported, which is slow
    assert matplotlib and matplotlib.origin
    return Path(matplotlib.origin).parent / "mpl-data/fonts/ttf"


def class_colour(index: int) -> Colour:
    """Bright colours, far apart for neighbouring indices."""
    red, green, blue = colorsys.hsv_to_rgb((0.14 + index * 0.381966) % 1, 0.8, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(
    image: np.ndarray,
    boxes: np.ndarray,
    labels: Sequence[str],
    colours: Sequence[Colour],
    longest_side: int,
    rings: Sequence[tuple[np.ndarray, Colour]] = (),
) -> Image.Image:
    """An RGB picture of an H×W×C uint8 `image`, resized to `longest_side`, with its N×4 corner `boxes`.

    `labels` and `colours` have one item for each box. An empty label draws no tag. `rings` are outlines, each
    K×2 points with its colour.
    """
    pixels = resize(image, longest_side / max(image.shape[:2]))
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0]).convert("RGB")
    scale = np.array([picture.width / image.shape[1], picture.height / image.shape[0]])
    thickness = max(2, longest_side // 500)
    corners = np.asarray(boxes, np.float64).reshape(-1, 2, 2) * scale
    centres = corners.mean(1)
    halves = np.maximum(np.abs(corners[:, 1] - corners[:, 0]), _SMALLEST_OUTLINE) / 2
    last = [picture.width - 1, picture.height - 1] * 2
    outlines = np.hstack([centres - halves, centres + halves]).round().clip(0, last).tolist()
    draw = ImageDraw.Draw(picture)
    for ring, colour in rings:
        points = (np.vstack([ring, ring[:1]]) * scale).clip(0, last[:2])
        draw.line(points.ravel().tolist(), tuple(colour), thickness // 2)
    font_size = max(12, longest_side // 64)
    for outline, colour in zip(outlines, colours, strict=True):
        draw.rectangle(outline, outline=tuple(colour), width=thickness)
    for outline, label, colour in zip(outlines, labels, colours, strict=True):
        if label:
            _draw_tag(picture, outline, label, colour, font_size)
    for outline, colour in zip(outlines, colours, strict=True):
        if outline[3] - outline[1] < 2 * font_size:  # a neighbour's tag could hide all of it
            draw.rectangle(outline, outline=tuple(colour), width=thickness)
    return picture


def _stamp(picture: Image.Image, text: str, colour: Colour, avoid: np.ndarray) -> None:
    """Frame the picture in `colour`, and write `text` in the corner clearest of the N×4 boxes `avoid`."""
    size = max(picture.size) // (28 if len(text) < 20 else 46)
    text, font = _typeset(text, size, picture.width - size)
    width, height = math.ceil(font.getlength(text)) + size, size * 3 // 2
    starts = np.array([(x, y) for y in (0, picture.height - height) for x in (0, picture.width - width)])
    corners = np.hstack([starts, np.add(starts, (width, height))])
    tagged = avoid.reshape(-1, 4) + np.array([-1, -1, 4, 0]) * size
    place = corners[(box_overlaps(corners, tagged) > 0).sum(1).argmin()].tolist()
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 0, picture.width - 1, picture.height - 1), outline=colour, width=2)
    draw.rectangle(place, fill=colour)
    draw.text((place[0] + size / 2, place[1] + height / 2), text, _ink(colour), font, anchor="lm")


def contact_sheet(pictures: Sequence[Image.Image], captions: Sequence[str], columns: int) -> Image.Image:
    """The pictures in rows of `columns`, each above its caption."""
    columns = max(1, min(columns, len(pictures)))
    width = max((picture.width for picture in pictures), default=0)
    lines = max((caption.count("\n") + 1 for caption in captions), default=0)
    line_height = _CAPTION_SIZE + 5
    heights = [
        max(picture.height for picture in pictures[start : start + columns]) + lines * line_height + _GAP
        for start in range(0, len(pictures), columns)
    ]
    sheet = Image.new("RGB", (_GAP + columns * (width + _GAP), _GAP + sum(heights)), _PAPER)
    draw = ImageDraw.Draw(sheet)
    for index, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        row, column = divmod(index, columns)
        left, top = _GAP + column * (width + _GAP), _GAP + sum(heights[:row])
        sheet.paste(picture, (left, top))
        for number, line in enumerate(caption.split("\n")):
            text, font = _typeset(line, _CAPTION_SIZE, width)
            draw.text((left, top + picture.height + 2 + number * line_height), text, (0, 0, 0), font)
    return sheet


def _draw_tag(picture: Image.Image, outline: list[float], label: str, colour: Colour, size: int) -> None:
    draw, room = ImageDraw.Draw(picture), picture.size
    text, font = _typeset(label, size, room[0] - 4)
    width, height = math.ceil(font.getlength(text)) + 4, size + 3
    left = max(0, min(outline[0], room[0] - width))
    above, below = outline[1] - height, outline[3] + 1
    is_small = outline[3] - outline[1] < 3 * height
    top = above if above >= 0 else below if is_small and below + height <= room[1] else outline[1] + 1
    draw.rectangle((left, top, left + width, top + height), fill=tuple(colour))
    draw.text((left + 2, top + 1), text, _ink(colour), font)


def _ink(background: Colour) -> Colour:
    return (0, 0, 0) if np.dot(background, (0.299, 0.587, 0.114)) > 110 else _PAPER


def _typeset(text: str, size: int, width: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """One line that fits `width`, and a font for it. A letter that no font has is spelled as its code."""
    text = " ".join(text.encode(errors="replace").decode().split())[:300]
    font = min(_fonts(size), key=lambda font: sum(not _has_glyph(font, letter) for letter in text))
    full = "".join(letter if _has_glyph(font, letter) else f"\\u{ord(letter):04x}" for letter in text)
    text, keep = full, min(len(full) // 2, width // 4)
    while keep and font.getlength(text) > width:  # names differ at either end, so the middle goes
        text, keep = f"{full[:keep]}…{full[-keep:]}", keep - 1
    return text, font


@cache
def _fonts(size: int) -> list[ImageFont.FreeTypeFont]:
    fonts = [ImageFont.truetype(font_folder() / FONT_FILES[0], size)]
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    return fonts


@cache
def _has_glyph(font: ImageFont.FreeTypeFont, letter: str) -> bool:
    return letter.isascii() or bytes(font.getmask(letter)) != bytes(font.getmask("\uffff"))
