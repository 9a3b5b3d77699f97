"""Image files to arrays at their own bit depth, upright, in little more memory than the pixels need."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from contreg_d2.errors import UserError

# Pillow's own limit is below the size of a line-scan image. `max_pixels` takes its place.
Image.MAX_IMAGE_PIXELS = None

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM", "GIF")
_BAND_PIXELS = 4_000_000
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


class BadImage(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


@dataclass(frozen=True)
class Header:
    pixels: int
    orientation: int
    deep: bool  # more than 8 bits a sample
    several_pages: bool
    width: int = 0
    height: int = 0


def read_header(path: Path, max_pixels: int) -> Header:
    with _opened(path, max_pixels) as image:
        return _header(image)


def decode(path: Path, max_pixels: int, notes: list[str] | None = None) -> np.ndarray:
    """The upright pixels, H×W×1 or H×W×3 RGB, in the file's own number type. Alpha is ignored."""
    with _opened(path, max_pixels) as image:
        header = _header(image)
        # Both libraries turn a TIFF upright themselves.
        orientation = 1 if image.format == "TIFF" else header.orientation
        if header.deep and len(image.getbands()) > 1:
            pixels = _decode_deep_colour(path)
        else:
            pixels = _copy_in_bands(image, image.mode if header.deep else _plain_mode(image))
    transpose, mirror_x, mirror_y = ORIENTATIONS[orientation]
    if transpose:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def row_bands(height: int, width: int) -> Iterator[slice]:
    """Slices of rows small enough that a temporary copy of one costs little."""
    rows = max(1, _BAND_PIXELS // max(1, width))
    for top in range(0, height, rows):
        yield slice(top, min(top + rows, height))


@contextmanager
def _opened(path: Path, max_pixels: int) -> Iterator[Image.Image]:
    try:
        # From a stream: given a path, Pillow maps the file into memory, and then garbles a turned TIFF.
        with open(path, "rb") as stream, closing(Image.open(stream, formats=_FORMATS)) as image:
            if image.width * image.height > max_pixels:
                raise BadImage(
                    path,
                    f"{image.width:,} × {image.height:,} pixels is over the limit of {max_pixels:,}; "
                    "raise DATASETS.MAX_PIXELS (--max-pixels) if the memory is there",
                )
            yield image
    except BadImage:
        raise
    except UnidentifiedImageError as error:
        raise BadImage(path, "not an image, or of a kind that cannot be read") from error
    except MemoryError as error:
        raise BadImage(path, "not enough memory to decode this image") from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        cause = getattr(error, "strerror", None) or f"damaged or truncated image ({error})"
        raise BadImage(path, cause) from error


def _header(image: Image.Image) -> Header:
    # The base method, because the PNG plug-in's would decode the whole image.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    deep = image.mode.startswith(("I", "F"))
    if isinstance(image, PngImagePlugin.PngImageFile):
        deep = ";16" in str(image.tile[0][3])
    elif image.format == "TIFF":
        deep = int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1))) > 8
    turned = image.format != "TIFF" and ORIENTATIONS.get(orientation, (False,))[0]
    return Header(
        width=image.height if turned else image.width,
        height=image.width if turned else image.height,
        pixels=image.width * image.height,
        orientation=orientation if orientation in ORIENTATIONS else 1,
        deep=deep,
        several_pages=image.format == "TIFF" and getattr(image, "is_animated", False),
    )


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


def _decode_deep_colour(path: Path) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour."""
    import cv2

    pixels = cv2.imread(os.fsencode(path), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise BadImage(path, "damaged or truncated image")
    return np.atleast_3d(pixels)[:, :, 2::-1]
