"""Image files to arrays at their own bit depth, upright, in little more memory than the pixels need."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from contreg_d2.errors import UserError

from .tiff import TiffPage, tiff_pages

# By a file's first bytes. `Image.open` would apply Pillow's size limit, which is below a line-scan image.
_READERS: dict[tuple[bytes, ...], type[ImageFile.ImageFile]] = {
    (b"\xff\xd8\xff",): JpegImageFile,
    (b"\x89PNG",): PngImageFile,
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): TiffImageFile,
    (b"BM",): BmpImageFile,
    (b"RIFF",): WebPImageFile,
    (b"P1", b"P2", b"P3", b"P4", b"P5", b"P6", b"Pf"): PpmImageFile,
    (b"GIF8",): GifImageFile,
}
_BAND_PIXELS = 4_000_000
_MOST_FRAMES = 100_000  # of an animation, whose header may claim any number
# EXIF orientation -> (transpose, then mirror left-right, then mirror top-bottom)
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
Levels = tuple[float, float] | None  # the values that become black and white
_Read = Callable[[list[str]], np.ndarray]  # gives the upright pixels, and appends to the notes
_END, _SCAN = b"\xff\xd9", b"\xff\xda"
_LOOK_AHEAD = b"\xff\x00" * 8  # the decoder reads up to 64 bits past the last one that it needs
_FILLER = bytes(range(1, 255))


class BadImage(UserError):
    """The image file at `path` cannot be used, because of `cause`."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


@dataclass(frozen=True)
class Header:
    """What an image file says of itself, before any pixel is decoded.

    Attributes:
        pixels: width times height.
        orientation: the EXIF value, from 1 to 8.
        deep: whether a sample has more than 8 bits.
        several_pages: whether the file holds further images, as a TIFF file or an animation may.
        width, height: of the upright image.
        white: the greatest possible value, for a PNM file of 9 to 15 bits.
    """

    pixels: int
    orientation: int
    deep: bool
    several_pages: bool
    width: int = 0
    height: int = 0
    white: float = math.inf


_Page = tuple[Header, _Read]


def read_header(path: Path, max_pixels: int) -> Header:
    """The header of the file's first page. Raises `BadImage`, also for more than `max_pixels` pixels."""
    with _opened(path) as pages:
        header, _ = _within_limits(path, pages[0], max_pixels, None)
        return replace(header, several_pages=len(pages) > 1)


def decode(
    path: Path, max_pixels: int, notes: list[str] | None = None, window: Levels = None, page: int = 0
) -> np.ndarray:
    """One page, upright, H×W×1 or H×W×3 RGB, in the file's own number type. Alpha is ignored.

    Args:
        path: a JPEG, PNG, TIFF, BMP, WebP, PNM or GIF file. Any other, or a damaged one, raises `BadImage`.
        max_pixels: a larger image is refused.
        notes: receives a phrase for each oddity that did not stop the reading.
        window: the values that will become black and white. A file that cannot reach its top is refused.
        page: which, from 0.
    """
    with _opened(path) as pages:
        return _within_limits(path, pages[page], max_pixels, window)[1]([] if notes is None else notes)


def decode_pages(path: Path, max_pixels: int, window: Levels = None) -> Iterator[np.ndarray | BadImage]:
    """Every page of a file in order, as `decode` gives it, or else the reason why it cannot be had.

    There is at least one. The frames of an animation are pages; thumbnails and previews are not.
    """
    try:
        with _opened(path) as pages:
            for page in pages:
                try:
                    with _as_bad_image(path):
                        yield _within_limits(path, page, max_pixels, window)[1]([])
                except BadImage as error:
                    yield error
    except BadImage as error:
        yield error


def row_bands(height: int, width: int) -> Iterator[slice]:
    """Slices of rows small enough that a temporary copy of one costs little."""
    rows = max(1, _BAND_PIXELS // max(1, width))
    for top in range(0, height, rows):
        yield slice(top, min(top + rows, height))


@contextmanager
def _opened(path: Path) -> Iterator[list[_Page]]:
    # From a stream: given a path, Pillow maps the file into memory, and then garbles a turned TIFF.
    with _as_bad_image(path), open(path, "rb") as stream:
        start = stream.read(4)
        stream.seek(0)
        reader = next((reader for marks, reader in _READERS.items() if start.startswith(marks)), None)
        if reader is None:
            raise BadImage(path, "not an image, or of a kind that cannot be read")
        if reader is TiffImageFile:
            yield _tiff(stream)
        else:
            yield list(_pnm(stream)) if reader is PpmImageFile else _other(reader(stream), stream)


@contextmanager
def _as_bad_image(path: Path) -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except MemoryError as error:
        raise BadImage(path, "not enough memory to decode this image") from error
    except Image.DecompressionBombError as error:
        raise BadImage(path, "too large for its kind of file; save it as plain grey or RGB") from error
    except (ImportError, NotImplementedError) as error:
        raise BadImage(path, f"cannot be decoded here: {error}") from error
    except Exception as error:  # decoders raise many types for a damaged file
        cause = getattr(error, "strerror", None) or f"damaged or truncated image ({error})"
        raise BadImage(path, cause) from error


def _within_limits(path: Path, page: _Page, max_pixels: int, window: Levels) -> _Page:
    header = page[0]
    if header.pixels > max_pixels:
        raise BadImage(
            path,
            f"{header.width:,} × {header.height:,} pixels is over the limit of {max_pixels:,}; "
            "raise DATASETS.MAX_PIXELS (--max-pixels) if the memory is there",
        )
    if window and window[1] > header.white + 1:
        raise BadImage(
            path,
            f"wrong depth: its values end at {header.white:g}, but the model's intensity window is not "
            "for such values; train on such files, with INPUT.INTENSITY_RANGE in their own units",
        )
    return page


def _tiff(stream: BinaryIO) -> list[_Page]:
    found, lack = tiff_pages(stream)

    @cache
    def in_pillow() -> TiffImageFile:
        stream.seek(0)
        return TiffImageFile(BytesIO(stream.read()))  # or Pillow would read the whole file for each page

    def read(page: TiffPage, orientation: int, notes: list[str]) -> np.ndarray:
        if page.plain:
            return _upright(page.pixels(notes), orientation)
        page.require_whole()
        image = in_pillow()
        image.seek(page.position)
        return _copy_in_bands(image, _plain_mode(image))  # which Pillow has turned upright

    def refuse(notes: list[str]) -> np.ndarray:
        raise OSError(lack)

    pages: list[_Page] = []
    for page in found:
        header = _header((page.width, page.height), page.orientation, page.deep)
        pages.append((header, partial(read, page, header.orientation)))
    return [*pages, (pages[0][0], refuse)] if lack else pages


def _other(image: ImageFile.ImageFile, stream: BinaryIO) -> list[_Page]:
    arguments: Any = image.tile[0].args if image.tile else None
    deep = image.mode.startswith(("I", "F"))
    if image.format == "PNG":
        deep = ";16" in str(arguments)
    # The base method, because the PNG plug-in's would decode the whole image.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    count = getattr(image, "n_frames", 1)
    if count > _MOST_FRAMES:
        raise ValueError(f"it claims {count:,} frames")
    header = _header(image.size, orientation, deep)

    def stored(page: int, notes: list[str]) -> np.ndarray:
        if deep and page:
            raise NotImplementedError("a further frame of a 16-bit animation")
        image.seek(page)
        if deep and len(image.getbands()) > 1:
            return _deep_png(stream)
        if image.format == "JPEG":
            stream.seek(0)
            return _copy_in_bands(_load_jpeg(stream.read(), notes), _plain_mode(image))
        pixels = _copy_in_bands(image, image.mode if deep else _plain_mode(image))
        if image.format == "WEBP" and page == count - 1:
            _require_written(stream, pixels)
        return pixels

    def read(page: int, notes: list[str]) -> np.ndarray:
        return _upright(stored(page, notes), header.orientation)

    return [(header, partial(read, page)) for page in range(count)]


def _require_written(stream: BinaryIO, pixels: np.ndarray) -> None:
    """WebP silently decodes zeros to a smear. A whole file ends in many only if its image ends flat."""
    stream.seek(0)
    content = stream.read()
    content = content[: 8 + int.from_bytes(content[4:8], "little")]
    zeros = len(content) - len(content.rstrip(b"\0"))
    if zeros >= 16 and np.ptp(pixels.reshape(-1, pixels.shape[2])[-4 * zeros :], 0).max() > 1:
        raise OSError("its end was never written")


def _pnm(stream: BinaryIO) -> Iterator[_Page]:
    """Binary PNM images may simply follow each other in one file."""
    image = PpmImageFile(stream)
    while True:
        tile: Any = image.tile[0]
        white = tile.args[1] if tile.codec_name != "raw" and image.mode != "1" else 0
        if white > 255:
            header = replace(_header(image.size, 1, True), white=white if white < 65535 else math.inf)
            yield header, partial(_deep_pnm, image, stream)
        else:
            yield from _other(image, stream)
        bits = {"1": 1, "F": 32, "I": 16}.get(image.mode, 16 if white > 255 else 8) * len(image.getbands())
        size = math.ceil(image.width * bits / 8) * image.height
        end = stream.seek(tile.offset + size)
        # With room for another image, what follows is one, or else the file is damaged.
        follows = stream.read(2) in (b"P4", b"P5", b"P6") or stream.seek(0, os.SEEK_END) - end >= size
        if tile.codec_name == "ppm_plain" or not follows:
            return
        stream.seek(end)
        image = PpmImageFile(stream)


def _header(size: tuple[int, int], orientation: Any, deep: bool) -> Header:
    orientation = int(orientation) if orientation in ORIENTATIONS else 1
    width, height = size[::-1] if ORIENTATIONS[orientation][0] else size
    return Header(width * height, orientation, deep, False, width, height)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    transpose, mirror_x, mirror_y = ORIENTATIONS[orientation]
    if transpose:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def _plain_mode(image: Image.Image) -> str:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return "L" if palette[0::3] == palette[1::3] == palette[2::3] else "RGB"
    return "L" if image.mode in ("1", "L", "LA") else "RGB"


def _copy_in_bands(image: Image.Image, mode: str) -> np.ndarray:
    """Converting the whole image at once would hold three or four copies of it."""
    image.load()
    image.info.pop("transparency", None)
    pixels = np.empty(0)
    for rows in row_bands(image.height, image.width):
        part = image.crop((0, rows.start, image.width, rows.stop))
        band = np.atleast_3d(np.asarray(part if part.mode == mode else part.convert(mode)))
        if rows.start == 0:
            pixels = np.empty((image.height, *band.shape[1:]), band.dtype.newbyteorder("="))
        pixels[rows] = band
    return pixels


def _deep_png(stream: BinaryIO) -> np.ndarray:
    """Of colour, Pillow keeps only the high bytes. Told the other byte order, it keeps the low ones."""

    def read_as(layouts: dict[str, str]) -> np.ndarray:
        stream.seek(0)
        image = PngImageFile(stream)
        image.tile = [tile._replace(args=layouts.get(str(tile.args), tile.args)) for tile in image.tile]
        return _copy_in_bands(image, image.mode)[:, :, :3]

    stream.seek(0)
    if PngImageFile(stream).tile[0].args == "LA;16B":  # grey and alpha: four bytes, the grey ones first
        high, low, _ = np.dsplit(read_as({"LA;16B": "RGBA"}), 3)
        return high * np.uint16(256) + low
    pixels = read_as({}) * np.uint16(256)
    pixels += read_as({"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L"})
    return pixels


def _deep_pnm(image: ImageFile.ImageFile, stream: BinaryIO, notes: list[str]) -> np.ndarray:
    """The values as stored. Pillow stretches grey ones to 16 bits, and cuts colour to 8."""
    tile: Any = image.tile[0]
    stream.seek(tile.offset)
    as_text, shape = tile.codec_name == "ppm_plain", (image.height, image.width, len(image.getbands()))
    values = np.fromfile(stream, "u2" if as_text else ">u2", math.prod(shape), sep=" " if as_text else "")
    if values.max() > tile.args[1]:
        raise ValueError(f"it holds values above its stated maximum of {tile.args[1]}")
    return values.astype(np.uint16).reshape(shape)


def _load_jpeg(content: bytes, notes: list[str]) -> Image.Image:
    """The decoded image. Raises OSError if its data ends early; `notes` is told of a missing end marker.

    libjpeg paints the rest grey when it meets that marker early, and Pillow does not pass its warning on.
    """
    stream = BytesIO(content)
    JpegImageFile(stream)
    start = stream.tell()  # of the first scan: a thumbnail before it has an end marker of its own
    end = content.find(_END, start)
    data = content[:end] if end >= 0 else content.rstrip(b"\0")  # zeros: reserved, and never written
    if data.find(_SCAN, start) < 0:
        # Without the marker, the decoder waits for more data, which Pillow does report.
        image = _jpeg_image(data + _LOOK_AHEAD)
    else:
        # Several scans need the marker. Whole ones never read what is put before it.
        image = _jpeg_image(data + _END)
        if image.tobytes() != _jpeg_image(data + _FILLER + _END).tobytes():
            raise OSError("its data ends early")
    if end < 0:
        notes.append("JPEG files that lack their end marker, but no pixels")
    return image


def _jpeg_image(content: bytes) -> Image.Image:
    image = JpegImageFile(BytesIO(content))
    image.load()
    return image
